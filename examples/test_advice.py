"""A step that is over its budget, and is brought under it by following the advice.

With ``PLANT_REGRESSION=1``, ``test_train_step`` ignores it, and fails with the advice.
"""

from functools import partial

import pytest
import torch
from models import PLANT_REGRESSION, Transformer
from torch.utils.checkpoint import checkpoint

BUDGET = 16 * 2**20

pytestmark = pytest.mark.torchmem(baseline=False)


def measure_step(torchmem, *, checkpoints):
    model, tokens = Transformer(vocabulary=256, depth=4), torch.randint(256, (4, 128))
    if checkpoints:
        for block in model.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    with torchmem.measure(model) as step:
        model(tokens).logsumexp(-1).mean().backward()
    return step


def test_the_advice_says_how_to_get_under_the_budget(torchmem):
    step = measure_step(torchmem, checkpoints=False)
    best = step.advice[0]
    assert best.code == "checkpoint"
    assert step.peak - best.saves < BUDGET < step.peak


@pytest.mark.memory_budget(peak=BUDGET)
def test_train_step(torchmem):
    measure_step(torchmem, checkpoints=not PLANT_REGRESSION)
