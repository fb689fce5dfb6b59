"""Size costs nothing under `torchmem run`."""

import ctypes
import json
import math
import mmap
import struct
from pathlib import Path

import numpy as np
import pytest

from tests.support.programs import run_script

pytestmark = [pytest.mark.cuda(virtual=True), pytest.mark.sweep]

WIDTH, INNER, VOCABULARY, LAYERS = 4096, 11008, 32000, 32
LAYER = {
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    **{f"mlp.{name}_proj": (INNER, WIDTH) for name in ("gate", "up")},
    "mlp.down_proj": (WIDTH, INNER),
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (WIDTH,)),
}
SHAPES = {
    **dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, WIDTH)),
    **{f"model.layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in LAYER.items()},
    "model.norm": (WIDTH,),
}
PARAMETERS = sum(map(math.prod, SHAPES.values()))
ON_GPU = {
    "converted_on_the_host": 4 * PARAMETERS,
    "straight_to_the_gpu": 2 * PARAMETERS,
    "resized_with_lora": 2 * (PARAMETERS + 2 * 8 * WIDTH) + 4 * LAYERS * 2 * 2 * 8 * WIDTH,
    "by_safetensors": 2 * PARAMETERS,
    "there_and_back": 2 * PARAMETERS,
    "built_and_sharded": 2 * (256 * 8192 * 32768 + 16 * 8192 * 8192) // 64,
    "many_small_layers": 4 * 1000 * 720 * 720,
}


def write_sparse_checkpoint(folder):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    # The small tensors come first, since Linux reads ahead of those.
    for name, shape in sorted(SHAPES.items(), key=lambda item: len(item[1])):
        start, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode().ljust(2**16)
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "llama"}')  # Its defaults are the 7B's.
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


def cached_bytes(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        start = ctypes.c_void_p(np.frombuffer(mapped, dtype=np.uint8).ctypes.data)
        pages = ctypes.create_string_buffer(len(mapped) // mmap.PAGESIZE + 1)
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapped)), pages) == 0
    return pages.raw.count(1) * mmap.PAGESIZE


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    write_sparse_checkpoint(folder / "llama-7b")
    return folder


@pytest.fixture(scope="module")
def costs(folder):
    source = Path(__file__).with_name("large_program.py").read_text()
    offline = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}
    ran = run_script(folder, source, gpu="a100-80gb", env=offline)
    assert ran.status == 0, ran.stderr
    assert "Recording had to stop" not in ran.stderr
    return json.loads(ran.stdout.splitlines()[-1])


@pytest.mark.parametrize("way", ON_GPU)
def test_the_weights_reach_the_gpu_and_cost_the_host_nothing(costs, way):
    assert costs[way]["on_gpu"] == ON_GPU[way]
    assert costs[way]["grown"] < 2**30
    assert costs[way]["read"] < 2**27


@pytest.mark.usefixtures("costs")
def test_the_checkpoint_is_not_read(folder):
    assert cached_bytes(folder / "llama-7b" / "model.safetensors") < 2 * PARAMETERS // 100
