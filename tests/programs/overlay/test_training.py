"""Programs that save and rotate checkpoints, under the torchmem command itself."""

import pytest

from tests.programs.overlay.trees import files_in, snapshot
from tests.support.programs import run_script

pytestmark = pytest.mark.cuda(virtual=True)

# One program, as importing these libraries is most of what it costs. Its first run is allowed to
# write, and so leaves the checkpoints that the second one finds.
PROGRAM = """
import os, sys
import lightning, torch, transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file, save_file

is_first = not os.path.exists("out/weights.pt")
os.makedirs("out", exist_ok=True)
state = {"weight": torch.full((4,), 1.0 if is_first else 2.0, device="cuda")}
torch.save(state, "out/weights.pt")
save_file(state, "out/weights.safetensors")
for loaded in (torch.load("out/weights.pt"), load_file("out/weights.safetensors")):
    assert loaded["weight"].tolist() == state["weight"].tolist()

config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, n_positions=8)
data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 2
arguments = transformers.TrainingArguments(
    "out/trainer", max_steps=2 if is_first else 5, save_steps=1, save_total_limit=2, report_to=[],
    eval_strategy="steps", eval_steps=1, load_best_model_at_end=True, disable_tqdm=True,
    metric_for_best_model="calls", greater_is_better=True,
)
trainer = transformers.Trainer(
    transformers.GPT2LMHeadModel(config), arguments, train_dataset=data, eval_dataset=data,
    compute_metrics=lambda _: {"calls": trainer.state.global_step},
)
trainer.train(resume_from_checkpoint=not is_first)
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

saver = ModelCheckpoint(
    "out/lightning", "{epoch}", monitor="score", mode="max", save_top_k=1, save_last=True
)
lightning.Trainer(
    max_epochs=1 if is_first else 3, callbacks=[saver], logger=False, enable_progress_bar=False
).fit(
    Module(),
    torch.utils.data.DataLoader(torch.ones(2, 4), num_workers=1),
    ckpt_path=None if is_first else "out/lightning/last.ckpt",
)
print("lightning sees", *sorted(os.listdir("out/lightning")))
"""


def test_old_checkpoints_survive_and_no_new_one_is_left(tmp_path):
    for name in ("lightning", "transformers", "accelerate"):
        pytest.importorskip(name)
    first = run_script(tmp_path, PROGRAM, options=["--steps", "all", "--writable", "out"])
    assert first.status == 0, first.stderr
    out = tmp_path / "out"
    saved = {"trainer/checkpoint-1/model.safetensors", "lightning/epoch=0.ckpt", "weights.pt"}
    assert saved < set(files_in(out))
    # So that the second run writes text files that are new, beside its weights.
    for name in ("config.json", "trainer_state.json"):
        (out / "trainer" / name).unlink()
    before = snapshot(out)

    second = run_script(tmp_path, PROGRAM, options=["--steps", "all"])
    assert second.status == 0, second.stderr
    assert "trainer sees checkpoint-4 checkpoint-5\n" in second.stdout
    assert "lightning sees epoch=2.ckpt last.ckpt\n" in second.stdout
    after = snapshot(out)
    del before["trainer"], after["trainer"]  # Those files came and went, which set its times.
    assert after == before
    assert "out/" in second.stderr
