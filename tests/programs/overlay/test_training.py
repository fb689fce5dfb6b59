"""A program that saves and rotates checkpoints, under the torchmem command itself."""

import pytest

from tests.programs.overlay.trees import make_tree, snapshot
from tests.support.programs import run_script

pytestmark = pytest.mark.cuda(virtual=True)

OLD = [
    "weights.pt",
    "weights.safetensors",
    "trainer/model.safetensors",
    "trainer/checkpoint-0/model.safetensors",
    "trainer/checkpoint-1/model.safetensors",
    "trainer/checkpoint-1/trainer_state.json",
    "lightning/epoch=0.ckpt",
    "lightning/last.ckpt",
]
# One program, as importing these libraries is most of what it costs.
PROGRAM = """
import os
import lightning, torch, transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file, save_file

state = {"weight": torch.full((2,), 3.0, device="cuda")}
torch.save(state, "out/weights.pt")
save_file(state, "out/weights.safetensors")
for loaded in (torch.load("out/weights.pt"), load_file("out/weights.safetensors")):
    assert loaded["weight"].tolist() == [3.0, 3.0]

config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, n_positions=8)
data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 2
for steps, resume in ((2, False), (4, True)):
    arguments = transformers.TrainingArguments(
        "out/trainer", max_steps=steps, save_steps=1, save_total_limit=2, report_to=[],
        eval_strategy="steps", eval_steps=1, load_best_model_at_end=True, disable_tqdm=True,
        metric_for_best_model="score",
    )
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config), arguments, train_dataset=data, eval_dataset=data,
        compute_metrics=lambda _: {"score": float(trainer.state.global_step == 2)},
    )
    trainer.train(resume_from_checkpoint=resume)
trainer.save_model()
trainer.save_state()
print("trainer sees", *sorted(name for name in os.listdir("out/trainer") if "checkpoint" in name))

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        self.log("score", float(self.global_step))
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

for epochs, resume in ((1, None), (3, "out/lightning/last.ckpt")):
    saver = ModelCheckpoint(
        "out/lightning", "{epoch}", monitor="score", mode="max", save_top_k=1, save_last=True,
        enable_version_counter=False,
    )
    loader = torch.utils.data.DataLoader(torch.ones(1, 4), num_workers=1)
    lightning.Trainer(
        max_epochs=epochs, callbacks=[saver], logger=False, enable_progress_bar=False
    ).fit(Module(), loader, ckpt_path=resume)
print("lightning sees", *sorted(os.listdir("out/lightning")))

os.mkdir("wanted")
torch.save(state, "wanted/weights.pt")
"""


def test_old_checkpoints_survive_and_no_new_one_is_left(tmp_path):
    for name in ("lightning", "transformers", "accelerate"):
        pytest.importorskip(name)
    out = make_tree(tmp_path / "out", dict.fromkeys(OLD, "weeks of training"))
    before = snapshot(out)
    ran = run_script(tmp_path, PROGRAM, options=["--steps", "all", "--writable", "wanted"])
    assert ran.status == 0, ran.stderr
    # The best and the last.
    assert "trainer sees checkpoint-2 checkpoint-4\n" in ran.stdout
    assert "lightning sees epoch=2.ckpt last.ckpt\n" in ran.stdout
    after = snapshot(out)
    # A folder's times may differ, as a new config.json is real until the run ends.
    assert sorted(after) == sorted(before)
    assert [after[name] for name in OLD] == [before[name] for name in OLD]
    assert "out/lightning/epoch=0.ckpt" in ran.stderr
    assert (tmp_path / "wanted/weights.pt").is_file()
