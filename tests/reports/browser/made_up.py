"""The reports that a run of suite.py does not give."""

from pytest_torchmem.measurement import BANDS, Advice, TimelinePoint
from pytest_torchmem.programs.launch import RunOutcome
from pytest_torchmem.programs.verdict import Growth, Verdict
from pytest_torchmem.reports.verdicts import ProgramReport
from tests.reports.samples import report, result

GiB = 2**30
LONG = "base_model.model.model.language_model.layers.31.self_attn.q_proj.lora_A.default"
ADVICE = Advice("checkpoint", 3 * GiB, f"checkpoint {LONG}, for 33% more FLOPs")


def made_up_reports():
    errors = [f"cannot read /home/{'folder/' * 20}test_net.json", "x" * 300]
    failed = RunOutcome(None, "exited with status 1", False, ())
    runs = [("t4", outcome("t4", 15, followed=False)), ("a100-80gb", outcome("a100-80gb", 79))]
    return {
        "nothing": report(),
        "errors": report(result("test_a", 100, 100, notes=[LONG * 3]), errors=errors),
        "bands": all_bands(),
        "program": ProgramReport("train.py", [*runs, ("l4", failed)]),
    }


def all_bands():
    """Its budget and its baseline cross every band, and their labels have little room."""
    made = report(result("test_a", 690, 700, budget=695, layers=[LONG]))
    (record,) = made.records
    timeline = [
        TimelinePoint(n * 1024, phase, tuple(700 * 1024 * (band == n) for band in range(7)))
        for n, phase in zip(
            range(len(BANDS)), ["forward", "backward", "optimizer"] * 3, strict=False
        )
    ]
    details = record.details._replace(timeline=timeline, advice=(ADVICE,))
    made.records = [record._replace(details=details)]
    return made


def outcome(gpu, usable, *, followed=True):
    """The program needs 20 GiB, of which 18 are its peak."""
    details = result("", 9 * 2**20, 9 * 2**20, layers=["0", "1"]).measurements[0].details
    figures = details.figures | {"reserved": 20 * GiB}
    verdict = Verdict(
        gpu=gpu,
        device="cuda:0",
        fits=usable >= 20,
        needed=20 * GiB,
        available=usable * GiB,
        was_followed=followed,
        ended_by_running_out=False,
        out_of_memory=None,
        smallest_gpu="a100-80gb",
        steps=3,
        was_stopped=True,
        fullest_step="step 2",
        kinds={"activations": 18 * GiB, "fragmentation": 2 * GiB},
        details=details._replace(figures=figures, baseline=None, advice=(ADVICE,)),
        growth=Growth(0, 0, None),
    )
    return RunOutcome(verdict, "", False, ())
