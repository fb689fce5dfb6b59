"""A failure opens with its cause, tells it once, and lists only what grew."""

import json

import pytest

from tests.plugin.project import failure_of, opening_of

NET = """
    from torch import nn
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.checkpoint import checkpoint

    def on(change):
        return change in os.environ.get("CHANGE", "").split()

    class Block(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.qkv, self.p = nn.Linear(width, width), 0.2 if on("p") else 0.1
            self.act = nn.GELU() if on("class") else nn.ReLU()

        def forward(self, x):
            q = self.qkv(x)[:, None]
            if on("eager"):
                y = (q @ q.mT).softmax(-1) @ q
            else:
                with sdpa_kernel(SDPBackend.MATH if on("math") else SDPBackend.FLASH_ATTENTION):
                    y = nn.functional.scaled_dot_product_attention(q, q, q)
            return self.act(x + y[:, 0])

    class Net(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.backbone = nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Tanh())
            self.layers = nn.ModuleList(Block(width) for _ in range(12 if on("deep") else 8))

        @torch.enable_grad()
        def forward(self, x):
            with torch.set_grad_enabled(on("backbone")):
                x = self.backbone(x)
            for layer in self.layers:
                if os.environ.get("CHECKPOINT") and not on("checkpoint"):
                    x = checkpoint(layer, x, use_reentrant=False)
                else:
                    x = layer(x)
            if on("line"):
                x = x.repeat(1, 1, 4).exp()
            return x

    def test_step(torchmem):
        dtype = torch.float64 if on("dtype") else torch.float32
        model = Net(32 if on("wide") else 16).to(dtype)
        batch = torch.ones(2, 128 if on("long") else 64, 8, dtype=dtype)
        kind = torch.optim.Adam if on("adam") else torch.optim.SGD
        optimizer = kind(model.parameters())
        with torchmem.measure(model, optimizer):
            for _ in range(2 if on("twice") else 1):
                model(batch).sum().backward()
            optimizer.step()
"""


@pytest.fixture
def after(project, monkeypatch):
    def run(change, *flags, source=NET, edit=None):
        project.write(source)
        project.record()
        if edit:
            project.edit(edit)
        monkeypatch.setenv("CHANGE", change)
        result = project.run("--torchmem", *flags)
        result.assert_outcomes(failed=1)
        return result

    return run


OPENINGS = {
    "long": ["the input grew: x float32[2, 64, 8] -> float32[2, 128, 8]"],
    "eager": ["the attention kernel changed: flash -> eager (matmul and softmax)"],
    "math": ["the attention kernel changed: flash -> math"],
    "adam": ["the optimizer changed: SGD -> Adam"],
    "twice": ["the number of backward passes changed: 1 -> 2"],
    "backbone": ["gradient mode changed in backbone: no_grad -> on"],
    "deep": ["layer added: layers.8-11 (Block)"],
    "class": ["layer changed: layers.0-7.act (GELU): was ReLU"],
    "wide": [
        "layer changed: backbone.0 (Linear) and layers.0-7.qkv (Linear): out_features 16 -> 32 "
        "(and so did in_features)"
    ],
    "dtype": [
        "the input changed its dtype: x float32[2, 64, 8] -> float64[2, 64, 8]",
        "layer changed: backbone.0 (Linear) and layers.0-7.qkv (Linear): dtype float32 -> float64",
    ],
}


@pytest.mark.parametrize("change", OPENINGS)
def test_the_cause_comes_first_and_the_rest_is_short(after, change):
    result = after(change)
    assert opening_of(result) == OPENINGS[change]
    assert len(failure_of(result)) <= 20


def test_checkpointing_that_was_switched_off(after, monkeypatch):
    monkeypatch.setenv("CHECKPOINT", "1")
    result = after("checkpoint")
    assert opening_of(result) == ["gradient checkpointing was switched off"]
    assert any(line.startswith("layers.0-7 (Block) itself") for line in failure_of(result))


def test_a_new_line_is_the_cause_and_not_a_setting_that_costs_nothing(after, project):
    result = after("line p")
    source = (project.path / "test_net.py").read_text(encoding="utf-8")
    line = source[: source.index(".exp()")].count("\n") + 1
    size = f"{2 * 64 * 16 * 4 * 4 / 1024} KiB"
    assert opening_of(result) == [
        f"new tensor: aten::exp in (model) (Net) adds {size}, at test_net.py:{line}"
    ]
    lines = failure_of(result)
    start = lines.index("new or larger tensors") + 1
    assert lines[start : start + 2] == [
        f"+{size} aten::exp test_net.py:{line} x = x.repeat(1, 1, 4).exp()",
        "",
    ]
    assert "also: layer changed: layers.0-7 (Block): p 0.1 -> 0.2" in lines


def test_v_has_the_tables_of_the_other_figures(after):
    titles = [line for line in failure_of(after("long", "-v")) if ", by layer" in line]
    assert sorted(title.split(",")[0] for title in titles) == ["activations", "flops", "peak"]


def as_format_2(tests):
    """What such a file knows. Its layers are in another form, which reads the same."""
    entry = tests["test_step"]["step"]["cpu"]
    del entry["setup"], entry["by_line"]


@pytest.mark.parametrize(
    ("change", "opening"),
    [
        ("long", "probably the input grew: every layer does 2 times"),
        ("deep", "layer added: la"),
        ("line", "activations grew most in (model) (Net): +32.0 KiB, probably by aten::exp at"),
    ],
)
def test_an_older_baseline_is_explained_as_well_as_it_can_be(after, change, opening):
    result = after(change, edit=as_format_2)
    (first,) = opening_of(result)
    assert first.startswith(opening)


MLP = """
    def test_step(torchmem):
        model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
        batch = torch.ones(256 if os.environ.get("CHANGE") else 32, 256)
        with torchmem.measure(model):
            model(batch).sum().backward()
"""


@pytest.mark.parametrize("edit", [None, as_format_2], ids=["3", "2"])
def test_weights_that_did_not_change_are_not_blamed_in_any_format(after, project, edit):
    reports = [f"--torchmem-report=out/r.{suffix}" for suffix in ("json", "md")]
    result = after("batch", "-v", *reports, source=MLP, edit=edit)
    files = project.files("out")
    assert "(weights)" not in "\n".join(failure_of(result)) + files["r.md"].decode()
    (found,) = json.loads(files["r.json"])["measurements"]
    assert found["causes"] == opening_of(result)
    assert found["causes"][0] in files["r.md"].decode()
    operators = [line["operator"] for line in found["changes"]["peak"]["lines"]]
    assert operators
    assert "(weights)" not in operators


def test_gradient_mode(after):
    source = """
        def test_step(torchmem):
            model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))
            with torchmem.measure(model), torch.set_grad_enabled("CHANGE" in os.environ):
                model(torch.ones(256, 16))
    """
    assert opening_of(after("on", source=source)) == ["gradient mode changed: no_grad -> on"]


def test_casts_that_autocast_keeps(after):
    source = """
        import contextlib

        def test_step(torchmem):
            layers = [torch.nn.Linear(256, 256, bias=False) for _ in range(4)]
            model, batch = torch.nn.Sequential(*layers), torch.ones(2, 256)
            kept = torch.ones(1)
            outer = torch.autocast("cpu") if "CHANGE" in os.environ else contextlib.nullcontext()
            with outer, torchmem.measure(model), torch.no_grad():
                kept = kept.repeat(100_000)
                with torch.autocast("cpu"):
                    model(batch)
    """
    result = after("on", source=source)
    assert opening_of(result)[0].startswith("autocast's cast copies of the weights now stay alive")
    assert not any("aten::repeat" in line for line in failure_of(result))


def test_an_edited_line_whose_tensor_is_the_same_is_not_listed(after, project):
    source = """
        @pytest.mark.torchmem
        def test_step():
            old = torch.ones(2**16)
            {}
    """
    project.write(source.format(""))
    project.record()
    project.write(source.format("new = torch.ones(2**14)").replace("old", "renamed"))
    lines = failure_of(project.run("--torchmem"))
    assert lines[0].startswith("new tensor: aten::ones adds 64.0 KiB, at test_net.py:")
    assert not any("renamed" in line for line in lines)


LORA = """
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    def test_step(torchmem):
        change, history = os.environ.get("CHANGE"), []
        sizes = dict(hidden_size=32, intermediate_size=64, num_attention_heads=2, vocab_size=64)
        attention = "eager" if change == "eager" else "sdpa"
        config = LlamaConfig(**sizes, num_hidden_layers=2, attn_implementation=attention)
        model = LlamaForCausalLM(config)
        if change != "checkpoint":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")).train()
        ids = torch.ones(2, 256 if change == "long" else 122, dtype=torch.long)

        def step():
            out = model(input_ids=ids, labels=ids, use_cache=False)
            out.loss.backward()
            if change == "kept":
                history.append(out)

        torchmem.measure_steps(step, model, steps=2)
"""


def test_a_lora_step_of_transformers(project, monkeypatch):
    pytest.importorskip("peft")
    project.write(LORA)
    project.record()
    openings = {}
    for change in ("checkpoint", "long", "eager", "kept"):
        monkeypatch.setenv("CHANGE", change)
        openings[change] = opening_of(project.run("--torchmem"))
    (switched,) = openings["checkpoint"]
    assert switched.startswith("gradient checkpointing was switched off")
    assert switched.endswith("gradient_checkpointing True -> False")
    assert openings["long"] == [
        "the input grew: input_ids int64[2, 122] -> int64[2, 256] (and so did labels)"
    ]
    assert openings["eager"] == OPENINGS["eager"]
    held, made = openings["kept"]
    assert held.startswith("history[2].logits holds what leaks; stored at test_net.py:")
    assert held.endswith("history.append(out)")
    assert "aten::linear at transformers/" in made
    assert made.endswith("out = model(input_ids=ids, labels=ids, use_cache=False)")
