"""Measures a whole test for ``--torchmem-all``. Errors here must never change its outcome."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from pytest_torchmem.analysis.advice.kept_events import MOST_EVENTS
from pytest_torchmem.analysis.analysis import Analysis
from pytest_torchmem.analysis.flops.registry import USER_RULES, needs_shapes
from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.measurement import HolderRequest, Measurement
from pytest_torchmem.profilers.holders.search import with_holders
from pytest_torchmem.profilers.simulate import SIMULATES, with_headroom
from pytest_torchmem.recording.calls.tensorless_functions import TensorlessFunctions
from pytest_torchmem.recording.profiler.recorder import ProfilerRecorder
from pytest_torchmem.simulation.simulator import Simulator

# Global, like the code objects that it is about.
_TENSORLESS = TensorlessFunctions()


@dataclass
class AutomaticResult:
    """Filled in when the block ends. Both stay ``None`` if it held no tensor."""

    measurement: Measurement | None = None
    reason: str | None = None
    """Why it could not be measured."""


@contextmanager
def measure_automatically(
    *, timeline: bool = False, holders: HolderRequest | None = None
) -> Iterator[AutomaticResult]:
    # Such a test has no budget, so only the HTML report, which has the timeline, shows advice.
    analysis = Analysis(flops=True, timeline=timeline, keeps=MOST_EVENTS if timeline else 0)
    result = AutomaticResult()
    recorder = ProfilerRecorder(
        (),
        analysis.feed,
        needs_shapes,
        USER_RULES,
        tensorless=_TENSORLESS,
        optional=True,
        gates=True,
    )
    with ExitStack() as recording:
        with _error_as_reason(result):
            if Simulator.running:
                raise MeasurementError(SIMULATES)
            recording.enter_context(recorder)
        yield result
        if result.reason is None:
            with _error_as_reason(result):
                recording.close()
                _TENSORLESS.learn(analysis.position.tensor_lines())
                measurement = analysis.measurement("step", step := analysis.step_figures())
                if any(device.peak or device.workspace for device in measurement.devices.values()):
                    result.measurement = with_holders(
                        with_headroom(measurement), holders, analysis, step, recorder.lines_run
                    )


@contextmanager
def _error_as_reason(result: AutomaticResult) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        result.reason = str(error) or repr(error)
