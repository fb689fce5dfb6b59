"""Programs that use the usual libraries run with no change."""

from pathlib import Path

import pytest

from tests.support.checkpoints import write_sparse_llama
from tests.support.programs import run_script
from tests.support.sizes import GiB

pytestmark = pytest.mark.cuda(virtual=True)

SCRIPTS = Path(__file__).parent / "scripts"
WIDTH, INNER, LAYERS, WORDS, RANK = 1024, 4096, 2, 32000, 8
EMBEDDINGS = 2 * WORDS * WIDTH
MATRICES = LAYERS * (4 * WIDTH * WIDTH + 3 * WIDTH * INNER)
NORMS = (2 * LAYERS + 1) * WIDTH
LORA = LAYERS * 2 * 2 * RANK * WIDTH


def run(folder, script, *arguments):
    ran = run_script(folder, (SCRIPTS / f"{script}.py").read_text(), *arguments)
    assert ran.status == 0, ran.stderr
    doubts = {"partly-attributed", "need-estimated", "tracer-replaced", "weights-on-host"}
    assert doubts.isdisjoint(ran.note_codes)
    return ran


def assert_is_the_allocators_peak(ran):
    """The script has printed max_memory_allocated() last."""
    assert ran.figures["peak"] + ran.figures["workspace"] == int(ran.stdout.split()[-1])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
    write_sparse_llama(folder, LlamaConfig(**sizes, num_attention_heads=8, vocab_size=WORDS))
    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "</s>": 2, "b": 3}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", pad_token="?")
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("trainer", ["trainer", pytest.param("sft", marks=pytest.mark.sweep)])
def test_lora(tmp_path, llama, trainer):
    ran = run(tmp_path, "fine_tune", llama, trainer, "bf16")
    assert (ran.verdict["steps"], ran.verdict["stopped"]) == (3, True)
    assert ran.figures["weights"] == 2 * (EMBEDDINGS + MATRICES + NORMS) + 4 * LORA
    assert ran.figures["gradients"] == 4 * LORA


@pytest.mark.parametrize("trainer", [pytest.param("trainer", marks=pytest.mark.sweep), "sft"])
def test_lora_on_four_bits(tmp_path, llama, trainer):
    ran = run(tmp_path, "fine_tune", llama, trainer, "4bit")
    assert (ran.verdict["steps"], ran.verdict["stopped"]) == (3, True)
    # peft's preparation casts the other weights to fp32; trl casts the adapters to bf16.
    width = 4 if trainer == "trainer" else 2
    assert ran.figures["weights"] == MATRICES // 2 + width * (EMBEDDINGS + NORMS + LORA)


def test_generate(tmp_path, llama):
    ran = run(tmp_path, "generate", llama)
    assert ran.stdout.startswith("(4, 520) ")
    assert (ran.verdict["steps"], ran.verdict["stopped"]) == (0, False)
    assert ran.figures["weights"] == 2 * (EMBEDDINGS + MATRICES + NORMS)
    assert_is_the_allocators_peak(ran)


def test_a_mixture_of_experts_with_accelerate(tmp_path):
    ran = run(tmp_path, "experts")
    assert ran.verdict["steps"] == 8 // 2 // 2
    assert ran.figures["weights"] == ran.figures["gradients"] == 4 * int(ran.stdout.split()[0])
    assert_is_the_allocators_peak(ran)


def test_lightning_with_workers_and_pinned_memory(tmp_path):
    ran = run(tmp_path, "lightning_workers")
    weights = 4 * (1025 * 4096 + 4097 * 10)
    assert (ran.figures["weights"], ran.figures["optimizer"]) == (weights, 2 * weights)
    assert ran.verdict["stopped"]
    assert "Traceback" not in ran.stderr


@pytest.mark.sweep
def test_a_diffusers_pipeline(tmp_path):
    ran = run(tmp_path, "diffusion")
    assert ran.stdout.startswith("(128, 128) ")
    assert "cudnn-workspace" in ran.note_codes
    assert_is_the_allocators_peak(ran)


def test_a_triton_kernel(tmp_path):
    assert run(tmp_path, "triton_kernel").verdict["needed"] == 2 * GiB


@pytest.mark.sweep
def test_a_compiled_model(tmp_path):
    ran = run(tmp_path, "compiled")
    assert ran.figures["weights"] == 4 * (2049 * 8192 + 8193 * 2048)
    assert_is_the_allocators_peak(ran)
