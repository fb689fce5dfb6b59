"""For each of torch's operators, a simulation gives the virtual GPU's figures, or names it."""

import itertools

import pytest
import torch

from tests.simulation.fidelity.common_calls import COMMON_CALLS
from tests.simulation.fidelity.comparison import compare
from tests.simulation.fidelity.samples import calls_of

pytestmark = pytest.mark.cuda(virtual=True)

PARTS = 8
# At this size, these make millions of tensors or calls, or take minutes to get true values.
TOO_SLOW = {
    *("split", "unsafe_split", "unbind", "unbind_copy", "ormqr", "svd_lowrank", "pca_lowrank"),
    *("linalg.householder_product", "linalg.ldl_solve", "geqrf", "addbmm"),
    *("nn.functional.bilinear", "nn.functional.linear_cross_entropy"),
    "nn.functional.multilabel_margin_loss",
}


def operators(part):
    # The import forbids setting torch.backends' flags, which later tests do.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if info.name not in TOO_SLOW][part::PARTS]


def test_common_calls_are_right_and_need_no_note():
    compared = compare(COMMON_CALLS)
    assert len(compared) == len(COMMON_CALLS)
    assert [one for one in compared if one.notes or not one.agrees()] == []


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("samples", [1, pytest.param(None, id="all", marks=pytest.mark.sweep)])
def test_every_operator_is_right_or_named(samples, part):
    infos = operators(part)
    compared = compare([one for info in infos for one in itertools.islice(calls_of(info), samples)])
    assert [one for one in compared if one.is_silently_wrong()] == []
    assert sum(one.agrees() and not one.notes for one in compared) > len(infos) / 3
