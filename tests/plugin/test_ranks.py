"""Measurements of other processes: ranks that a test starts, and ranks that torchrun starts."""

import os
import subprocess
import sys

import pytest

from tests.plugin.project import failed_tests, prose_of
from tests.support.ranks import LOOPBACK

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")

ZERO, ONE = "step (rank 0 of 2)", "step (rank 1 of 2)"
WORKER = """\
import torch.distributed as dist
import torch.multiprocessing as mp
from pytest_torchmem import measure

def work(rank, world_size, store, measure=measure, names=(None,)):
    dist.init_process_group("gloo", store.as_uri(), world_size=world_size, rank=rank)
    for name in names:
        with measure(name=name):
            dist.all_reduce(torch.ones(256))
            allocate(None if rank else 10)
    dist.destroy_process_group()

def start(tmp_path, *rest, method="fork"):
    ranks = int(os.environ.get("RANKS", 2))
    mp.start_processes(work, (ranks, tmp_path / "store", *rest), ranks, start_method=method)

"""
SPAWNS = """
@pytest.mark.torchmem
def test_a(tmp_path):
    start(tmp_path)
"""


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)


def peaks(project, test="test_a"):
    entries = project.tests()[test].items()
    return {name: entry["cpu"]["figures"]["peak"] // 1024 for name, entry in entries}


def test_each_rank_has_a_baseline_and_a_regression_names_its_rank(project):
    project.write(SPAWNS, preamble=WORKER)
    project.record()
    assert peaks(project) == {ZERO: 10, ONE: 100}
    project.run("--torchmem-strict").assert_outcomes(passed=1)
    result = project.run("--torchmem", kib=200)
    assert f"peak regressed in '{ONE}': 100.0 KiB -> 200.0 KiB" in prose_of(result)
    assert f"in '{ZERO}'" not in prose_of(result)
    project.follow_advice(result, kib=200)
    assert peaks(project) == {ZERO: 10, ONE: 200}


def test_budgets_hold_on_spawned_ranks(project):
    source = """
        @pytest.mark.memory_budget(peak="50 KiB", communication=1024)
        def test_a(torchmem, tmp_path):
            start(tmp_path, method="spawn")
    """
    project.write(source, preamble=WORKER)
    result = project.run()
    assert failed_tests(result) == {"test_a"}
    assert f"peak over budget in '{ONE}'" in prose_of(result)
    assert "communication over" not in prose_of(result)
    assert "communication has a budget" not in prose_of(result)


def test_names_are_numbered_and_checked_as_in_one_process(project):
    source = """
        def test_a(torchmem, tmp_path):
            start(tmp_path, measure, [None, "eval", None])

        def test_forked_fixture(torchmem, tmp_path):
            start(tmp_path, torchmem.measure, [None, None])

        def test_twice(torchmem, tmp_path):
            start(tmp_path, measure, ["eval", "eval"])

        def test_not_listening(tmp_path):
            start(tmp_path)
    """
    project.write(source, preamble=WORKER)
    result = project.run("--torchmem-update")
    assert failed_tests(result) == {"test_twice"}
    assert "already has a measurement named 'eval (rank 0 of 2)'" in prose_of(result)
    assert project.tests().keys() == {"test_a", "test_forked_fixture"}
    names = {f"{name} (rank {n} of 2)" for name in ("step", "step-2") for n in (0, 1)}
    assert peaks(project, "test_forked_fixture").keys() == names
    assert peaks(project).keys() == names | {"eval (rank 0 of 2)", "eval (rank 1 of 2)"}


def test_children_without_a_group_count_if_they_can_be_told_apart(project):
    source = """
        def alone(index):
            with measure():
                allocate()

        @pytest.mark.torchmem
        @pytest.mark.parametrize("children", [1, 2])
        def test_a(children):
            allocate(5)
            mp.start_processes(alone, nprocs=children, start_method="fork")
    """
    project.write(source, preamble=WORKER)
    result = project.run("--torchmem-update")
    assert peaks(project, "test_a[1]") == {"step": 5, "step (child)": 100}
    assert "several child processes made a measurement named 'step'" in prose_of(result)


def test_another_number_of_ranks_is_neither_compared_nor_pruned(project, monkeypatch):
    project.write(SPAWNS, preamble=WORKER)
    project.record()
    monkeypatch.setenv("RANKS", "3")
    assert "no baseline for 'step (rank 0 of 3)'" in prose_of(project.run("--torchmem"))
    result = project.record("--torchmem-prune")
    assert len(peaks(project)) == 2 + 3
    assert "kept 2 not seen in this run: it was measured with another number" in prose_of(result)


def test_a_launched_rank_updates_and_prunes_only_its_own_entries(project, monkeypatch):
    source = "def test_a(torchmem):\n    with torchmem.measure(name=os.environ['NAME']): allocate()"
    project.write(source)
    monkeypatch.setenv("NAME", "old")
    project.record(kib=1)
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        project.record("--torchmem-prune", "--torchmem-strict", kib=10 + rank)
    monkeypatch.setenv("NAME", "new")
    project.record("--torchmem-prune", kib=20)
    assert peaks(project) == {"old": 1, "old (rank 0 of 2)": 10, "new (rank 1 of 2)": 20}


CONFTEST = """
    import pytest
    import torch.distributed as dist

    @pytest.fixture(scope="session", autouse=True)
    def group():
        dist.init_process_group("gloo")
        yield
        dist.barrier()
        dist.destroy_process_group()
"""
LAUNCHED = """
    import torch.distributed as dist

    @pytest.mark.torchmem
    def test_skipped_on_one():
        if dist.get_rank():
            pytest.skip()
        allocate(1)

    @pytest.mark.torchmem
    def test_a():
        dist.all_reduce(torch.ones(256))
        allocate(None if dist.get_rank() else 10)

    def test_next():
        dist.all_reduce(torch.ones(256))
"""


def torchrun(project, *arguments, kib):
    """Returns the exit status, and each rank's output."""
    logs = project.path / f"logs-{kib}"
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--redirects=1",
    ]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
    with subprocess.Popen(
        [*launcher, f"--log-dir={logs}", "-m", "pytest", "test_net.py", *arguments],
        env=environment | {"KIB": str(kib), "PYTHONDONTWRITEBYTECODE": "1"},
    ) as process:
        try:
            status = process.wait(timeout=120)
        finally:
            process.terminate()  # Which torchrun, unlike a kill, passes on to its ranks.
    return status, [path.read_text() for path in sorted(logs.rglob("stdout.log"))]


def test_under_torchrun_one_ranks_regression_stops_all_ranks_together(project):
    project.file("conftest.py", CONFTEST)
    project.write(LAUNCHED)
    assert torchrun(project, "--torchmem-update", "--torchmem-prune", kib=100)[0] == 0
    assert peaks(project) == {ZERO: 10, ONE: 100}
    assert peaks(project, "test_skipped_on_one") == {ZERO: 1}

    status, (zero, one) = torchrun(project, "--torchmem", "-x", kib=200)
    assert status != 0
    assert "rank 1 of 2 failed this test" in zero
    for output in (zero, one):
        assert f"peak regressed in '{ONE}'" in output
        assert "intended: torchrun --nproc-per-node=2 -m pytest 'test_net.py::test_a'" in output
        assert "1 failed" in output


def test_a_childs_failed_budget_has_advice(project):
    project.write("""
        import multiprocessing
        from pytest_torchmem import measure

        def infer():
            model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8)))
            with measure():
                model(torch.ones(1024, 64))

        @pytest.mark.memory_budget("1 MiB")
        def test_a():
            child = multiprocessing.get_context("fork").Process(target=infer)
            child.start()
            child.join()
    """)
    # Of eight outputs and the input, two outputs and the input remain.
    assert f"{(8 - 2) * 1024 * 64 * 4 / 2**20} MiB less peak" in prose_of(project.run())
