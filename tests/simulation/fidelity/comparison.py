"""Runs the same code on the virtual GPU and in a simulation of that GPU."""

import gc
import warnings
from contextlib import ExitStack
from typing import NamedTuple

import pytest
import torch

from pytest_torchmem import measure, simulate
from pytest_torchmem.virtual_gpu.activation import active_settings
from tests.simulation.fidelity.calls import Blank, Call, call

TOLERANCE = 0.02


class Comparison(NamedTuple):
    call: Call
    virtual: list[int]
    simulated: list[int] | Exception
    notes: list[str]
    """Those that say that these figures may be wrong."""

    def agrees(self):
        return self.simulated == pytest.approx(self.virtual, rel=TOLERANCE)

    def is_silently_wrong(self):
        return not (isinstance(self.simulated, Exception) or self.notes or self.agrees())


def same_gpu():
    return simulate(active_settings().gpu)


def doubts(measurement):
    return [note for note in measurement.notes if note.code == "unchecked-operator"]


def compare(calls):
    """A `Comparison` for each call that the virtual GPU accepts."""
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.simplefilter("ignore")
        gc.freeze()  # Collecting then takes no time.
        stack.callback(gc.unfreeze)
        take_cublas_workspaces()
        valid = [(one, found) for one in calls if isinstance(found := _attempt(one), list)]
        with same_gpu():
            take_cublas_workspaces()
            return [Comparison(one, virtual, *_predict(one)) for one, virtual in valid]


def take_cublas_workspaces():
    """They stay, and so would count only for the first call that needs them."""
    matrix, bias = Blank(64, 64, requires_grad=True), Blank(64)
    call(torch.addmm, bias, matrix, matrix).memory()


def _attempt(one):
    try:
        return one.memory()
    except Exception as error:
        failure = RuntimeError(repr(error))  # Without its frames, which hold tensors.
    gc.collect()
    return failure


def _predict(one):
    with measure(flops=False) as step:
        figures = _attempt(one)
    return figures, doubts(step)
