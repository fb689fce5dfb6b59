"""The test that happens to import a module first has the figures of any other."""

import gc
import importlib
import subprocess
import sys
import textwrap

import pytest
import torch

from pytest_torchmem import measure
from tests.support.sizes import F32, KiB, MiB

LEAVES_A_CYCLE = """
    def probe():
        try:
            import no_such_module
        except ImportError as error:
            kept = error

    probe()
"""


@pytest.fixture
def lazy(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write(source):
        (tmp_path / "lazy_module.py").write_text("import torch\n" + textwrap.dedent(source))
        importlib.invalidate_caches()

    yield write
    sys.modules.pop("lazy_module", None)


def use_it():
    local = torch.ones(KiB)
    import lazy_module  # noqa: F401

    return local.shape


def measure_twice():
    results = []
    for _ in range(2):
        with measure() as step:
            garbage = [torch.ones(1)]
            garbage.append(garbage)
            del garbage
            use_it()
            use_it()
        results.append(step)
    return results


@pytest.mark.parametrize("source", [LEAVES_A_CYCLE, "TABLE = torch.ones(64, 64) @ torch.eye(64)"])
def test_an_import_changes_no_figure(lazy, source):
    lazy(source)
    frozen = gc.get_freeze_count()
    for step in measure_twice():
        assert (step.peak, step.retained, step.flops, step.notes) == ((KiB + 1) * F32, F32, 0, ())
    assert gc.get_freeze_count() <= frozen


def test_large_tensors_of_an_import_are_noted(lazy):
    lazy("TABLE = torch.ones(2**20)")
    first, second = measure_twice()
    assert first.peak == second.peak
    assert "lazy_module, which allocated 4.0 MiB" in first.notes[0]


def test_an_import_that_keeps_its_callers_alive_is_noted(lazy):
    lazy("try:\n    import no_such_module\nexcept ImportError as error:\n    REASON = error")
    first, second = measure_twice()
    assert first.retained - second.retained == KiB * F32
    assert ([note.code for note in first.notes], second.notes) == (["lazy-import"], ())


def test_a_script_that_is_run_by_importing_it_counts(lazy):
    lazy("batch = torch.ones(2**18)\ntorch.nn.ReLU()(batch)")
    with measure() as step:
        importlib.import_module("lazy_module")
    assert (step.peak, step.notes) == (2 * MiB, ())


FIRST_OPTIMIZER = """
import torch
from pytest_torchmem import measure

def train():
    model = torch.nn.Linear(1024, 1024, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.ones(1024)).sum().backward()
    optimizer.step()

for _ in range(2):
    with measure() as step:
        train()
        train()
    print(step.peak // 2**20, step.retained, *step.notes)
"""


def test_the_first_optimizer_of_a_process():
    """It imports torch._dynamo. The weights and their gradient take 4 MiB each."""
    output = subprocess.check_output([sys.executable, "-c", FIRST_OPTIMIZER], text=True)
    assert output.splitlines() == ["8 0", "8 0"]
