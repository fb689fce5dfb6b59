"""``--torchmem-gpu``, in runs of pytest that share this process's virtual A100."""

import json

import pytest
import torch
from torch import nn

from pytest_torchmem import measure
from tests.plugin.project import Project, failed_tests, prose_of, summary_of

pytestmark = pytest.mark.cuda

GPU, KEY, MiB = "--torchmem-gpu=a100-80gb", "virtual:a100-80gb", 2**20
ON_GPU = """
def on_gpu(mib):
    return torch.empty(int(mib * 2**20), dtype=torch.uint8, device="cuda")

"""


@pytest.fixture
def project(pytester, monkeypatch):
    return Project(pytester, monkeypatch)


def figures(project, figure):
    return {name: test["step"][KEY]["figures"][figure] for name, test in project.tests().items()}


def test_a_cuda_test_runs_and_is_gated_with_reserved(project):
    project.write("""
        @pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
        def test_a():
            torch.empty(int(os.environ["KIB"]) * 2**20, dtype=torch.uint8, device="cuda")
    """)
    project.record(GPU, "--torchmem-all", kib=101)
    assert figures(project, "peak") == {"test_a": 101 * MiB}
    assert figures(project, "reserved") == {"test_a": 102 * MiB}  # A multiple of 2 MiB.
    result = project.run(GPU, "--torchmem-all", "--torchmem-report=r.json", kib=200)
    assert "reserved regressed, as predicted for a100-80gb: 102.0 MiB -> 200.0" in prose_of(result)
    assert f"--torchmem-update {GPU}" in prose_of(result)
    (found,) = json.loads((project.path / "r.json").read_bytes())["measurements"]
    assert (found["device"], found["predicted"], found["note_codes"]) == (
        KEY,
        True,
        ["virtual-gpu"],
    )
    assert found["headroom"] == (81150 - 510 - 200) * MiB


ORDERS = """
    kept = []
    CONSTANT = on_gpu(3)

    @pytest.fixture(scope="module")
    def shared():
        on_gpu(500)
        return on_gpu(5)

    @pytest.fixture
    def own():
        return on_gpu(12)

    pytestmark = pytest.mark.torchmem

    def test_leaks():
        on_gpu(1000)
        kept.extend([on_gpu(2), on_gpu(0.001)])

    def test_cycle():
        cycle = [on_gpu(64)]
        cycle.append(cycle)

    def test_small():
        on_gpu(0.5), on_gpu(4)

    def test_product():
        x = torch.empty(64, 64, device="cuda")
        x @ x

    def test_shared_1(shared):
        on_gpu(4)

    def test_shared_2(shared, own):
        on_gpu(4)
"""


@pytest.mark.parametrize("order", ["0 1 2 3 4 5", "5 4 3 2 1 0", "3 0 5 1 4 2"])
def test_reserved_does_not_depend_on_the_order_of_tests(project, order):
    project.write(ORDERS, preamble=ON_GPU)
    # In MiB. Up to 1 MiB takes a 2 MiB segment, and up to 10 MiB one of 20 MiB.
    added = {"leaks": 1000 + 2, "cycle": 64, "small": 2 + 20, "product": 2 + 20}
    added |= {"shared_1": 5 + 20, "shared_2": 5 + 12 + 20}
    names = [f"test_{name}" for name in added]
    project.record(GPU, *(f"test_net.py::{names[int(index)]}" for index in order.split()))
    assert figures(project, "reserved") == {f"test_{k}": (3 + n) * MiB for k, n in added.items()}


def test_running_out_of_memory_is_torchs_error_and_costs_the_next_test_nothing(project):
    project.write(
        """
        def test_too_much():
            first = on_gpu(60_000)
            on_gpu(60_000)

        def test_all_of_it():
            on_gpu(80_000)
        """,
        preamble=ON_GPU,
    )
    # In this process, pytester itself would keep the failure's frames.
    result = project.pytester.runpytest_subprocess(GPU)
    result.assert_outcomes(passed=1, failed=1)
    assert "FAILED test_net.py::test_too_much" in prose_of(result)
    assert "torch.OutOfMemoryError: CUDA out of memory" in prose_of(result)


READS = """
    def test_fails():
        total = torch.rand(2**24, device="cuda").sum()
        assert total.item() > 2**22

    def test_passes(torchmem):
        with torchmem.measure() as step:
            torch.rand(2**24, device="cuda").sum().item()
        assert "test_net.py:15 read a value" in " ".join(step.notes)

    def test_true_values():
        assert torch.arange(4, device="cuda").sum().item() == 7
"""


def test_a_failure_after_a_made_up_value_names_the_line(project):
    project.write(READS)
    result = project.run(GPU, "--show-capture=no")
    assert failed_tests(result) == {"test_fails", "test_true_values"}
    assert prose_of(result).count("this test ran on a virtual GPU") == 1
    assert "test_net.py:11 read a value that was made up" in prose_of(result)
    assert "1 passed after reading a made-up value, such as test_net.py::test_passes" in prose_of(
        result
    )
    result = project.run(GPU, "--torchmem-notes=error:made-up-value", "-k", "passes")
    assert "the note made-up-value is set to be an error" in prose_of(result)
    assert "made-up" not in prose_of(project.run(GPU, "--torchmem-notes=ignore:made-up-value"))


def test_the_note_on_cudnns_workspace_names_the_layers():
    model = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Conv2d(8, 8, 3), nn.ReLU())))
    with measure(model.cuda()) as step:
        model(torch.ones(1, 8, 32, 32, device="cuda"))
    (note,) = (note for note in step.notes if note.code == "cudnn-workspace")
    assert "convolution (in '0', '2', '4' and 2 more) ran" in note


def test_all_four_profilers_work(project):
    project.write("""
        def test_a(torchmem):
            model, x = torch.nn.Linear(256, 512).cuda(), torch.ones(64, 256, device="cuda")
            with torchmem.profile_layers(model) as layers:
                model(x)
            assert (layers.total.device_memory, layers.total.cpu_memory) == (64 * 512 * 4, 0)
            assert (layers.total.flops, layers.total.device_time) == (2 * 64 * 256 * 512, None)
            with torchmem.profile_lines() as lines:
                y = torch.empty(2**24, device="cuda")
            assert (lines.net.tensors, lines.net.gpu) == (2**26, 2**26)
            with torchmem.capture_activations(model) as capture:
                model(x)
            expected = model.weight.cpu().sum(1) + model.bias.cpu()
            torch.testing.assert_close(capture.tensors["out.0"][0], expected)
            assert torchmem.profile_graph(model, x).flops_forward == layers.total.flops
    """)
    project.run(GPU).assert_outcomes(passed=1)


def test_pruning_keeps_the_entries_of_other_gpus(project):
    project.write("@pytest.mark.torchmem\ndef test_a(): on_gpu(1)", preamble=ON_GPU)
    project.record(GPU)

    def add_others(tests):
        devices = tests["test_a"]["step"]
        devices.update({"virtual:t4": devices[KEY], "cuda": devices[KEY]})

    project.edit(add_others)
    assert "deleted 0 stale baselines" in summary_of(project.run(GPU, "--torchmem-prune"))
    assert set(project.tests()["test_a"]["step"]) == {KEY, "virtual:t4", "cuda"}
