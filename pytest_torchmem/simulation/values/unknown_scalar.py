"""The number that ``item()`` gives for a fake tensor whose value is not known."""

from typing import Any, NoReturn

from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.recording.tracing.frames import running_line
from pytest_torchmem.simulation.fake.call_stack import describe_line, in_generate

MADE_UP_NUMBER = 1.0
_GENERATE_WORKS = (
    "generate can be simulated to its full length, with one beam: pass max_new_tokens, "
    "eos_token_id=None and an attention_mask such as torch.ones_like(input_ids)."
)


def needs_data(what: str) -> MeasurementError:
    where = f"\n  at {describe_line(line)}" if (line := running_line()) else ""
    remedy = _GENERATE_WORKS if in_generate() else "Give the step fixed shapes and branches."
    return MeasurementError(
        f"{what} depends on data, and simulated tensors hold none.{where}\n{remedy} Or measure it "
        "on real tensors, or on the virtual GPU (--torchmem-gpu), where small tensors have values."
    )


class UnknownScalar(float):
    """It can be logged and summed, but raises if a branch or a size would depend on it."""

    def _branch(self, *other: object) -> NoReturn:
        raise needs_data("this branch")

    def _count(self, *digits: object) -> NoReturn:
        raise needs_data("this whole number")

    __bool__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _branch
    __int__ = __index__ = __trunc__ = __floor__ = __ceil__ = _count
    __hash__ = float.__hash__

    def __round__(self, digits: Any = None) -> Any:
        return self._count() if digits is None else self

    def _derived(self, *other: object) -> Any:
        """Always the same number: a sum of made-up ones means nothing, and might overflow."""
        return self if all(isinstance(value, int | float) for value in other) else NotImplemented

    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _derived
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _derived
    __neg__ = __pos__ = __abs__ = _derived
