"""The annotations that users' type checkers see are complete and true."""

import re
import typing
from dataclasses import fields
from pathlib import Path

import pytest
import torch

from pytest_torchmem import measure, profile_graph, simulate

# Each line that ends in a comment must get that error from mypy, and no other line may get one.
USERS_TEST = """
from pytest_torchmem import DoesNotFit, GraphNode, Layer, Source, TorchmemFixture, measure
from pytest_torchmem import mesure  # attr-defined

def test_step(torchmem: TorchmemFixture, error: DoesNotFit, node: GraphNode) -> None:
    with torchmem.measure(name="a") as step:
        pass
    layer: Layer = step.layers[""]
    source: Source = step.sources["peak"][0]
    code: str = step.notes[0].code
    peak: int = step.peak + layer.peak
    workspace: int = step.workspace  # assignment
    optimizer: int = layer.optimizer  # assignment
    step.peek  # attr-defined
    measure(flop=False)  # call-arg
    torchmem.measure(flop=False)  # call-arg
    torchmem.measure_steps(lambda: None, warmup="1")  # arg-type
    torchmem.simulate(80)  # arg-type
    torchmem.profile_graph("model")  # arg-type
    torchmem.profile_layers("model")  # arg-type
    torchmem.profile_lines(gpus="0")  # arg-type
    torchmem.capture_activations(None, max_layers="1")  # arg-type
    torchmem.register_flops()  # call-arg
"""


def test_mypy_rejects_wrong_arguments_and_accepts_right_ones(monkeypatch, tmp_path):
    api = pytest.importorskip("mypy.api")
    # For the project's mypy cache: without it, reading torch takes a minute.
    monkeypatch.chdir(Path(__file__).parent.parent)
    (path := tmp_path / "users_test.py").write_text(USERS_TEST)
    output = api.run([str(path)])[0]
    found = re.findall(r"users_test.py:(\d+): error: .*\[([\w-]+)\]$", output, re.M)
    lines = enumerate(USERS_TEST.splitlines(), start=1)
    assert found == [(str(n), line.split("# ")[1]) for n, line in lines if "# " in line]


def measured(model, batch):
    with measure(flops=False) as step:
        model(batch)
    return step


def simulated(model, batch):
    with simulate("t4"), measure() as step:
        torch.nn.Linear(4, 4)(batch)
    return step


@pytest.mark.parametrize(
    "make", [measured, simulated, lambda *arguments: profile_graph(*arguments).measurement]
)
def test_every_number_has_its_annotated_type(make):
    step = make(torch.nn.Linear(4, 4), torch.ones(2, 4))
    for result in (step, step.layers[""], step.sources["peak"][0]):
        hints = typing.get_type_hints(type(result))
        numbers = [f.name for f in fields(result) if hints[f.name] in (int, int | None)]
        assert numbers
        assert [
            name for name in numbers if not isinstance(getattr(result, name), hints[name])
        ] == []
