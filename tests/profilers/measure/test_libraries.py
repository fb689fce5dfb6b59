"""Other people's training loops, measured without naming anything."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from pytest_torchmem import measure
from tests.support.sizes import F32


@pytest.mark.filterwarnings("ignore")  # Lightning has much advice for so small a run.
def test_lightnings_trainer(tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(32, 64, bias=False), nn.Tanh())
            self.head = nn.Linear(64, 4, bias=False)

        def training_step(self, batch):
            loss = self.head(self.body(batch)).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    task, batches = Task(), DataLoader(torch.ones(3 * 8, 32), batch_size=8)
    trainer = lightning.Trainer(
        max_epochs=1, accelerator="cpu", logger=False, default_root_dir=tmp_path
    )
    with measure() as step:
        trainer.fit(task, batches)
    first, second = 32 * 64, 64 * 4
    assert step.weights == step.gradients == (first + second) * F32
    assert step.optimizer == 2 * step.weights + 2 * F32
    assert step.flops_forward == 3 * 2 * 8 * (first + second)
    assert step.flops_backward == 3 * 2 * 8 * (first + 2 * second)
    assert step.flops_optimizer == 0
    assert (step.layers["body.0"].calls, step.layers["head"].weights) == (3, second * F32)
    assert step.layers["body.1"].activations == 8 * 64 * F32


def test_a_lora_step_of_peft():
    import peft

    rows, width, rank = 8, 64, 4
    base = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(2)))
    model = peft.get_peft_model(base, peft.LoraConfig(r=rank, target_modules=["0", "1"]))
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    batch = torch.ones(rows, width)
    with measure() as step:
        model(batch).sum().backward()
        optimizer.step()
    frozen, adapter = width * width, width * rank
    assert step.weights == 2 * (frozen + 2 * adapter) * F32
    assert step.gradients == 4 * adapter * F32
    assert step.optimizer == 2 * step.gradients + 4 * F32
    assert step.flops_forward == 2 * rows * 2 * (frozen + 2 * adapter)
    # The first layer's input needs no gradient, and no frozen weight does.
    assert step.flops_backward == 2 * rows * (3 * adapter + frozen + 4 * adapter)
    assert step.layers["base_model.model.1.lora_A.default"].gradients == adapter * F32
    assert step.notes == ()
