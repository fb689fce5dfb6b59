"""The ``torchmem`` fixture."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

import pytest

import pytest_torchmem as api
from pytest_torchmem.deferred import is_complete, single_use
from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.plugin.options import OPTIONS

if TYPE_CHECKING:
    from torch import nn

    from pytest_torchmem.measurement import HolderRequest, Measurement, MeasureOptions
    from pytest_torchmem.notes import Note
    from pytest_torchmem.profilers.patterns import Patterns

_Rule = TypeVar("_Rule", bound=Callable[..., Any])
_Profile = TypeVar("_Profile", "api.LayerProfile", "api.LineProfile", "api.ActivationCapture")

MEASURE_OPTIONS = pytest.StashKey["MeasureOptions"]()
HOLDER_REQUEST = pytest.StashKey["HolderRequest"]()


class TorchmemFixture:
    """The functions of ``pytest_torchmem``, with results checked against budgets and baselines."""

    # torch must not load until a test measures: `api` is lazy, and other imports are in methods.

    def __init__(self, item: pytest.Item | None = None) -> None:
        self._item = item
        self._names: set[str] = set()
        self._measurements: list[Measurement] = []
        self._profile_notes: list[Note] = []
        self._unopened: list[str] = []
        self._finished = False
        self._undo = ExitStack()

    def measure(
        self, *tracked: object, name: str | None = None, flops: bool = True
    ) -> AbstractContextManager[Measurement]:
        """Measure the ``with`` block; see `pytest_torchmem.measure`."""
        from pytest_torchmem.profilers.measure import measure_with

        __tracebackhide__ = True
        with self._claiming(name) as name:
            block = measure_with(self._options(), tracked, name, flops, self._holders())
        self._unopened.append(name)
        return self._keep(block, name)

    def measure_steps(
        self,
        step: Callable[[], object],
        *tracked: object,
        name: str | None = None,
        warmup: int = 1,
        steps: int = 3,
        flops: bool = True,
    ) -> Measurement:
        """Measure one steady call of ``step``; see `pytest_torchmem.measure_steps`."""
        from pytest_torchmem.profilers.measure import measure_steps_with

        __tracebackhide__ = True
        with self._claiming(name) as name:
            measurement = measure_steps_with(
                self._options(), step, [*tracked], name, warmup, steps, flops, self._holders()
            )
        self._measurements.append(measurement)
        return measurement

    def measure_scaling(
        self,
        step: Callable[[int], object],
        *tracked: object,
        sizes: Iterable[SupportsIndex],
        name: str | None = None,
    ) -> api.Scaling:
        """Find how ``step(n)`` grows with n; see `pytest_torchmem.measure_scaling`."""
        from pytest_torchmem.profilers.scaling import measure_scaling_with

        __tracebackhide__ = True
        with self._claiming(name) as name:
            scaling = measure_scaling_with(self._options(), step, tracked, sizes, name)
        self._measurements.append(scaling.measurements[max(scaling.measurements)])
        return scaling

    def simulate(
        self, gpu: str | api.Gpu = "cuda", world_size: int = 1
    ) -> AbstractContextManager[None]:
        """Predict a GPU in the ``with`` block; see `pytest_torchmem.simulate`."""
        __tracebackhide__ = True
        return api.simulate(gpu, world_size)

    def profile_graph(
        self,
        model: nn.Module,
        *args: object,
        kwargs: Mapping[str, object] | None = None,
        name: str | None = None,
    ) -> api.GraphProfile:
        """FLOPs and memory by graph node; see `pytest_torchmem.profile_graph`."""
        from pytest_torchmem.profilers.graph.profile import profile_graph_with

        __tracebackhide__ = True
        with self._claiming(name, "graph") as name:
            profile = profile_graph_with(self._options(), model, args, kwargs, name)
        self._measurements.append(profile.measurement)
        return profile

    def register_flops(self, target: object) -> Callable[[_Rule], _Rule]:
        """Like `pytest_torchmem.register_flops`, but the rule ends with this test."""
        from pytest_torchmem.profilers.register_flops import register_flops, temporary_rule_for

        self._undo.enter_context(temporary_rule_for(target))
        return register_flops(target)

    def profile_layers(
        self, model: nn.Module, *, paths: Patterns = None, enabled: bool = True
    ) -> AbstractContextManager[api.LayerProfile]:
        """Time, memory and FLOPs by layer; see `pytest_torchmem.profile_layers`."""
        __tracebackhide__ = True
        block = api.profile_layers(model, paths=paths, enabled=enabled)
        return self._show(block) if enabled else block

    def profile_lines(
        self,
        *,
        include: Patterns = None,
        exclude: Patterns = None,
        gpus: int | Iterable[int] | None = None,
        events: str | Iterable[str] = "line",
    ) -> AbstractContextManager[api.LineProfile]:
        """Memory by source line; see `pytest_torchmem.profile_lines`."""
        __tracebackhide__ = True
        block = api.profile_lines(include=include, exclude=exclude, gpus=gpus, events=events)
        return self._show(block)

    def capture_activations(
        self,
        model: object,
        *,
        include: Patterns = None,
        exclude: Patterns = None,
        max_layers: int | None = None,
        stop_after_first_step: bool = False,
    ) -> AbstractContextManager[api.ActivationCapture]:
        """Copy layers' inputs and outputs; see `pytest_torchmem.capture_activations`."""
        __tracebackhide__ = True
        block = api.capture_activations(
            model,
            include=include,
            exclude=exclude,
            max_layers=max_layers,
            stop_after_first_step=stop_after_first_step,
        )
        return self._show(block)

    def _options(self) -> MeasureOptions:
        from pytest_torchmem.measurement import MeasureOptions

        return (self._item and self._item.stash.get(MEASURE_OPTIONS, None)) or MeasureOptions()

    def _holders(self) -> HolderRequest | None:
        return self._item.stash.get(HOLDER_REQUEST, None) if self._item else None

    @single_use
    def _show(self, block: AbstractContextManager[_Profile]) -> Iterator[_Profile]:
        """Puts the profile's table in the test's report, which pytest prints on failure or -rP."""
        from pytest_torchmem.checks.note_actions import visible

        profile = None
        try:
            with block as profile:
                yield profile
        finally:
            if self._item is not None and profile is not None and is_complete(profile):
                self._profile_notes += profile.notes
                notes = visible(profile.notes, self._item.config.stash[OPTIONS].note_actions)
                text = str(replace(profile, notes=notes))
                self._item.add_report_section("call", "torchmem", text)

    @single_use
    def _keep(self, block: AbstractContextManager[Measurement], name: str) -> Iterator[Measurement]:
        if name not in self._unopened:
            raise MeasurementError(f"{name!r} has been measured. Call measure for each block.")
        self._unopened.remove(name)
        opened = False
        try:
            with block as measurement:
                opened = True
                self._measurements.append(measurement)
                yield measurement
        finally:
            if not opened:
                self._names.remove(name)

    @contextmanager
    def _claiming(self, name: str | None, default: str = "step") -> Iterator[str]:
        """A call that is refused gives its name back."""
        self._names.add(name := self._unique_name(name, default))
        try:
            yield name
        except BaseException:
            self._names.remove(name)
            raise

    def _unique_name(self, name: str | None, default: str = "step") -> str:
        if self._finished:
            raise MeasurementError("the test has already ended, so this is too late to measure.")
        if name is None:
            numbered = (f"{default}-{number}" for number in itertools.count(2))
            name = next(n for n in itertools.chain([default], numbered) if n not in self._names)
        elif name in self._names:
            raise MeasurementError(f"this test already has a measurement named {name!r}.")
        return name


def finish_test(fixture: TorchmemFixture) -> tuple[list[Measurement], list[Note]]:
    """The test's measurements, and its profiles' notes. A later measurement is an error."""
    fixture._finished = True
    if fixture._unopened:
        raise MeasurementError(
            f"nothing was measured for {fixture._unopened[0]!r}: measure was called, but no block "
            "was opened with it. Write `with torchmem.measure(...):`."
        )
    if not all(map(is_complete, fixture._measurements)):
        raise MeasurementError(
            "a measurement had no result when the test ended, so it cannot be checked. It failed, "
            "or a fixture holds it open: to measure a whole test, use @pytest.mark.torchmem."
        )
    return fixture._measurements, fixture._profile_notes


FIXTURE = pytest.StashKey[TorchmemFixture]()


@pytest.fixture
def torchmem(request: pytest.FixtureRequest) -> Iterator[TorchmemFixture]:
    """Measures memory and FLOPs: ``with torchmem.measure(model, optimizer) as step: ...``"""
    fixture = request.node.stash[FIXTURE] = TorchmemFixture(request.node)
    yield fixture
    del request.node.stash[FIXTURE]
    fixture._undo.close()
