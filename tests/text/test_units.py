import re

import pytest

from pytest_torchmem.errors import SettingError
from pytest_torchmem.text.units import BYTES, FLOPS


@pytest.mark.parametrize(
    ("unit", "value", "amount"),
    [
        (BYTES, "64 MiB", 64 * 2**20),
        (BYTES, " 64mib\n", 64 * 2**20),
        (BYTES, "64\N{NO-BREAK SPACE}MB", 64 * 10**6),
        (BYTES, "1.5 GiB", 3 * 2**29),
        (BYTES, "4.35 kB", 4350),
        (BYTES, "1_000 bytes", 1000),
        (BYTES, "0", 0),
        (BYTES, 2**60 + 1, 2**60 + 1),
        (BYTES, 1.5e9, 15 * 10**8),
        (FLOPS, "1.5 GFLOP", 15 * 10**8),
        (FLOPS, "2 tflops", 2 * 10**12),
        (FLOPS, "3k", 3000),
        (FLOPS, 1e18, 10**18),
    ],
)
def test_amounts_as_people_type_them(unit, value, amount):
    assert unit.parse(value) == amount


@pytest.mark.parametrize(
    ("unit", "value", "cause"),
    [
        (BYTES, "1,5 GB", "ambiguous"),
        (BYTES, "1,500", "ambiguous"),
        (BYTES, "-1 MiB", "negative"),
        (BYTES, float("nan"), "not a finite number"),
        (BYTES, float("inf"), "not a finite number"),
        (BYTES, "", "not a finite number"),
        pytest.param(BYTES, "9" * 5000, "not a finite number", id="endless"),
        (BYTES, 1.5, "Add a unit"),
        (BYTES, True, "neither a number nor a text"),
        (BYTES, None, "neither a number nor a text"),
        (BYTES, "2 G", "Did you mean 'GiB' or 'GB'?"),
        (BYTES, "2 GFLOP", "not a number of bytes"),
        (FLOPS, "2 GiB", "not a number of FLOPs"),
    ],
)
def test_ambiguous_or_wrong_amounts_are_refused_with_the_cause(unit, value, cause):
    with pytest.raises(SettingError, match=re.escape(cause)):
        unit.parse(value)


def test_output_is_in_binary_units():
    assert [BYTES.format(n) for n in (0, 1023, 1024, 3 * 2**19, -(2**30))] == [
        "0 B",
        "1,023 B",
        "1.0 KiB",
        "1.5 MiB",
        "-1.0 GiB",
    ]
    assert FLOPS.format_change(15 * 10**8) == "+1.5 GFLOP"


def test_different_amounts_never_look_the_same():
    assert BYTES.format_pair(2**20, 2**20 + 1) == ("1,048,576 B", "1,048,577 B")
    assert BYTES.format_pair(2**20, 2**21) == ("1.0 MiB", "2.0 MiB")
