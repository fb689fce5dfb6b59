"""What `torchmem run` says that a program needs."""

import json

import pytest

from tests.support.programs import python, run_script, torchmem, usable, write_script
from tests.support.sizes import GiB, MiB

pytestmark = pytest.mark.cuda(virtual=True)

TAKE = """
import sys, torch
def take(gibibytes):
    return torch.empty(int(gibibytes * 2**30), dtype=torch.uint8, device="cuda")
"""
MLP = """
import sys, torch
with torch.device("cuda"):
    model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, bias=False) for _ in range(4)))
    data = torch.empty(2**28)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for step in range(3):
    model(torch.ones(int(sys.argv[1]), 8192, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
"""
WEIGHTS = 4 * 8192 * 8192 * 4
# The last segment holds 1 GiB of the 12 that it was made for, so none of it can go back.
FRAGMENTED = TAKE + "take(12); kept = take(1); take(12)"


def test_the_cache_is_no_part_of_the_need(tmp_path):
    ran = run_script(tmp_path, TAKE + "for size in (4, 5, 6, 7): take(size)")
    assert (ran.status, ran.figures["reserved"]) == (0, (4 + 5 + 6 + 7) * GiB)
    assert (ran.verdict["needed"], ran.verdict["smallest_gpu"]) == (7 * GiB, "rtx-2080-ti")
    spare = (usable("rtx-4090") - 7 * GiB) / GiB
    first = ran.stderr.strip().splitlines()[0]
    assert first == f"torchmem: train.py fits rtx-4090, with {spare:.1f} GiB to spare."


@pytest.mark.parametrize("settings", ["", "expandable_segments:True", "max_split_size_mb:512"])
def test_torch_frees_its_cache_before_it_runs_out(tmp_path, settings):
    source = TAKE + "for size in (10, 15, 20, 25, 5): take(size)\nprint('went on')"
    ran = run_script(tmp_path, source, env={"PYTORCH_CUDA_ALLOC_CONF": settings})
    assert (ran.status, ran.stdout, ran.verdict["needed"]) == (1, "went on\n", 25 * GiB)
    assert ran.verdict["out_of_memory"]["amount"] == 25 * GiB
    assert ran.verdict["smallest_gpu"] == "rtx-5090"
    more = (25 * GiB - usable("rtx-4090")) / GiB
    assert f"train.py does not fit rtx-4090: it needs {more:.1f} GiB more." in ran.stderr


def test_fragmentation_is_part_of_the_need(tmp_path):
    ran = run_script(tmp_path, FRAGMENTED)
    assert (ran.status, ran.verdict["needed"], ran.figures["peak"]) == (1, 24 * GiB, 13 * GiB)
    assert ran.verdict["kinds"]["fragmentation"] == 11 * GiB


def test_the_programs_own_emptying_of_the_cache_counts(tmp_path):
    ran = run_script(tmp_path, FRAGMENTED.replace("; kept", "; torch.cuda.empty_cache(); kept"))
    assert (ran.status, ran.verdict["needed"]) == (0, 13 * GiB)


@pytest.mark.parametrize(("extra", "status"), [(0, 0), (1, 1)])
def test_the_verdict_turns_on_the_last_segment(tmp_path, extra, status):
    size = usable("t4") // (2 * MiB) * 2 * MiB + extra
    assert run_script(tmp_path, TAKE + f"take({size} / 2**30)", gpu="t4").status == status


def test_the_figures_are_those_of_a_run_that_nobody_watches(tmp_path):
    ran = run_script(tmp_path, MLP, 4096, options=["--steps", "all"])
    unwatched = "import pytest_torchmem; pytest_torchmem.use_virtual_gpu('rtx-4090')" + MLP
    assert ran.stdout == python(tmp_path, unwatched, "4096")
    allocated, reserved = map(int, ran.stdout.split())
    assert ran.figures["peak"] + ran.figures["workspace"] == allocated
    assert allocated <= ran.verdict["needed"] <= ran.figures["reserved"] == reserved
    kinds = ran.verdict["kinds"]
    assert (kinds["weights"], kinds["tracked"]) == (WEIGHTS, 4 * 2**28)
    assert kinds["optimizer"] == 2 * WEIGHTS + 4 * 4  # With a step counter for each layer.
    assert sum(kinds.values()) == ran.verdict["needed"]
    assert ran.figures["flops_forward"] == 4 * 2 * 4096 * 8192 * 8192


def test_it_says_where_it_first_ran_out_in_every_format(tmp_path):
    batch = 2**17  # 4 GiB for the input, and for each layer's output.
    reports = [word for name in ("a.md", "a.html") for word in ("--report", name)]
    ran = run_script(tmp_path, MLP, batch, gpu="t4", options=reports)
    # After 2 GiB of weights and data, the input and two outputs fit in 14.6 GiB.
    where = {"amount": 4 * GiB, "layer": "2", "lineno": 8, "step": "step 1"}
    assert where.items() <= ran.verdict["out_of_memory"].items()
    assert (ran.status, ran.verdict["steps"], ran.report["passed"]) == (1, 3, False)
    assert "past-out-of-memory" in ran.note_codes
    for text in (ran.stderr, *((tmp_path / name).read_text() for name in ("a.md", "a.html"))):
        assert "does not fit t4: it needs" in text
        assert "it first ran out in step 1, asking for 4.0 GiB, for aten::linear" in text
        assert "0-3 (Linear)" in text


def test_each_of_several_gpus_gets_a_verdict_and_the_worst_decides(tmp_path):
    write_script(tmp_path, TAKE + "take(13).view(torch.bfloat16).neg_(); print('ran')")
    gpus = ("--gpu", "rtx-3060", "--gpu", "l4")
    ran = torchmem(tmp_path, "run", *gpus, "--report", "a.json", "train.py")
    runs = json.loads((tmp_path / "a.json").read_text())["runs"]
    assert (ran.status, ran.stdout) == (1, "ran\nran\n")
    # The T4 is large enough, but has no bfloat16.
    found = [(run["gpu"], run["fits"], run["smallest_gpu"]) for run in runs]
    assert found == [("rtx-3060", False, "rtx-4080"), ("l4", True, "rtx-4080")]


def test_the_fullest_of_several_devices_decides(tmp_path):
    ran = run_script(
        tmp_path, TAKE + "a = take(9); torch.cuda.set_device(1); take(9); take(16)", gpu="2x t4"
    )
    assert (ran.status, ran.verdict["needed"]) == (1, 16 * GiB)
    assert "the peak on cuda:1" in ran.stderr


def test_other_threads_and_idle_times_count(tmp_path):
    source = """
from concurrent.futures import ThreadPoolExecutor
first = take(1)
with ThreadPoolExecutor(2) as threads:
    loaded = list(threads.map(lambda _: torch.ones(2**28, device="cuda"), range(4)))
for _ in range(50_000):
    is_traced = sys.gettrace() is not None
print(is_traced)
del loaded[0]
last = torch.zeros(2**29, device="cuda")
"""
    ran = run_script(tmp_path, TAKE + source)
    assert (ran.stdout, ran.figures["peak"]) == ("False\n", (1 + 4 - 1 + 2) * GiB)
    lines = ran.report["measurements"][0]["largest"]["peak"]["lines"]
    assert [(line["amount"], line["lineno"]) for line in lines] == [
        (3 * GiB, 9),
        (2 * GiB, 14),
        (GiB, 4),
    ]


def test_a_program_with_a_profiler_of_its_own_still_gets_its_verdict(tmp_path):
    source = """
kept = take(1)
torch.cuda.memory._record_memory_history(None)
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
    take(2)
print(any(event.name == "aten::empty" for event in profile.events()))
"""
    ran = run_script(tmp_path, TAKE + source)
    assert (ran.stdout, ran.verdict["needed"], ran.figures["peak"]) == ("True\n", 3 * GiB, 3 * GiB)
    assert "partly-attributed" in ran.note_codes


def test_a_limit_of_the_programs_own_ends_it_as_on_a_real_gpu(tmp_path):
    ran = run_script(tmp_path, TAKE + "torch.cuda.set_per_process_memory_fraction(0.25); take(8)")
    assert (ran.status, ran.verdict["followed"]) == (1, False)
    assert ran.verdict["out_of_memory"]["amount"] == 8 * GiB
    assert "does not fit rtx-4090: torch refused it memory" in ran.stderr


def test_what_may_make_a_longer_run_need_more_is_noted(tmp_path):
    source = """
import gc
weight = torch.ones(8, device="cuda", requires_grad=True)
optimizer, unused, kept = torch.optim.SGD([weight]), torch.optim.Adam([weight]), []
cycle = [take(1)]
cycle.append(cycle)
del cycle
while torch.cuda.memory_allocated() > 2**30:
    kept.append([[] for _ in range(50_000)])
while True:
    kept.append(take(1 / 64))
    optimizer.step()
"""
    ran = run_script(tmp_path, TAKE + source)
    assert {"still-growing", "idle-optimizer", "cycles-freed"} <= set(ran.note_codes)


def test_a_model_that_fits_only_by_staying_on_the_host_has_a_note(tmp_path):
    source = TAKE + "torch.nn.Linear(4096, 4096)(torch.ones(1, 4096, device='cuda').cpu()).cuda()"
    ran = run_script(tmp_path, source)
    assert (ran.status, ran.figures["weights"]) == (0, 0)
    assert "weights-on-host" in ran.note_codes
