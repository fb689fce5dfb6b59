"""Code that must give the same results with deferred tensors as without. Run as a script.

Each case runs twice in one process, before `install` and after. A case seeds before each draw,
since only the first deferred draw is the one that torch would make.
"""

import copy
import ctypes
import io
import json
import os
import pickle
import sys
import threading
import traceback
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

from pytest_torchmem.programs import host_weights
from pytest_torchmem.programs.host_weights import factories, loading
from pytest_torchmem.programs.host_weights.pages import is_touched
from pytest_torchmem.torch_compat.host_tensors import has_key

LIMIT = 1024
SHAPE = (64, 48)
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def drawn(*shape, seed=0):
    torch.manual_seed(seed)
    return torch.randn(*shape or SHAPE)


def error_of(function):
    try:
        function()
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        return list(f"{type(error)} {str(error).splitlines()[0]}".encode())
    raise AssertionError("no error")


@case
def each_factory():
    made = []
    for make in (
        lambda: torch.zeros(SHAPE),
        lambda: torch.ones(*SHAPE, dtype=torch.half),
        lambda: torch.full(size=SHAPE, fill_value=0.1),
        lambda: torch.full(SHAPE, 3),
        lambda: torch.rand(SHAPE, generator=torch.Generator().manual_seed(5)),
        lambda: torch.normal(2.0, 3.0, SHAPE),
        lambda: torch.randn_like(torch.empty(SHAPE).T),
        lambda: torch.full_like(torch.arange(4096), 2, dtype=torch.float64),
        lambda: torch.empty(SHAPE).new_ones(50, 50),
        lambda: torch.empty_strided(SHAPE, (1, 64)).uniform_(),
    ):
        torch.manual_seed(1)
        made.append(make())
    return made, torch.initial_seed(), torch.ones(SHAPE, requires_grad=True).requires_grad


@case
def initializers():
    weights = []
    for initialize in (nn.init.trunc_normal_, nn.init.orthogonal_, nn.init.xavier_uniform_):
        torch.manual_seed(2)
        weights.append(initialize(nn.Parameter(torch.empty(SHAPE))))
    torch.manual_seed(2)
    return weights, nn.Embedding(*SHAPE, padding_idx=3).weight


@case
def arithmetic_with_numbers():
    x = drawn().bfloat16()
    return x * 0.1 + 0.3, x % 0.75, x.clamp(-1, 1).exp_(), 2**x, x > 0, x.long(), x / x.T.T


@case
def a_copy_keeps_the_values_of_its_time():
    source, row = drawn(), torch.arange(48.0)
    early = source.half()
    source[5] = row
    row.zero_()
    source.data.mul_(2)
    later = copy.deepcopy(source)
    source.zero_()
    return early, later, source


@case
def views_share_their_writes():
    base = drawn()
    first, second = base[:32], base.view(-1)[1000:]
    same = torch.empty(0).set_(base.untyped_storage(), 0, SHAPE)
    first.add_(base[32:])
    return second.sum(), same, base.fill_(1)[0, 0], first


@case
def concatenation():
    parts = [drawn(), torch.arange(48.0)[None], drawn(seed=1).double()]
    return torch.cat(parts), torch.stack([parts[0], parts[0]], 1), parts[0].repeat(2, 1)


@case
def a_buffer_filled_in_a_loop():
    buffer, total = torch.ones(1100, 4), drawn()
    for row in range(1100):
        buffer[row] = row
    for _ in range(100):
        total = total * 0.5 + 1
    return buffer, total


@case
def leaving_torch():
    kept = io.BytesIO()
    torch.save(drawn(), kept)
    return (
        drawn().numpy().sum(),
        np.asarray(drawn()[3:]).max(),
        np.from_dlpack(drawn()).min(),
        drawn().tolist(),
        list(str(drawn()).encode()),
        pickle.loads(pickle.dumps(drawn())),
        torch.load(io.BytesIO(kept.getvalue())),
        safetensors.torch.load(safetensors.torch.save({"x": drawn()})),
        drawn().untyped_storage()[8:12].tolist(),
        drawn().share_memory_(),
        drawn().resize_(70, 48)[:64],
    )


@case
def memory_that_others_share_stays():
    arrays = []
    for share in (torch.Tensor.numpy, np.from_dlpack):
        target = torch.arange(64 * 48.0).view(SHAPE).clone()
        arrays.append(share(target))
        target.copy_(drawn())
    return arrays


@case
def written_through_a_pointer():
    target, source = torch.empty(SHAPE), np.ones(SHAPE, dtype=np.float32)
    ctypes.memmove(target.data_ptr(), source.ctypes.data, source.nbytes)
    return target.half()


@case
def legacy_interfaces():
    x = drawn()
    return isinstance(x, torch.FloatTensor), x.new(2, 3).zero_(), x.new_tensor([1, 2])


@case
def kernels_that_come_before_ours():
    indices = torch.arange(1024).expand(2, -1)
    sparse = torch.sparse_coo_tensor(indices, torch.ones(1024), check_invariants=True)
    return torch.sparse.mm(sparse, drawn(1024, 4)), torch.max_pool1d(drawn(), 2)


@case
def an_operator_that_is_defined_later():
    drawn()
    library = torch.library.Library("later", "FRAGMENT")
    library.define("total(Tensor x) -> Tensor")
    library.impl("total", lambda x: x.sum(), "CPU")
    try:
        return torch.ops.later.total(drawn())
    finally:
        library._destroy()


@case
def errors_come_at_once():
    return [
        error_of(call)
        for call in (
            lambda: drawn().copy_(drawn().T),
            lambda: drawn().normal_(0, -1),
            lambda: drawn().long().mul_(0.5),
            lambda: drawn()[:1].expand(SHAPE).add_(1),
            lambda: torch.cat([drawn(), drawn().T]),
            lambda: torch.zeros(SHAPE, colour=1),
            lambda: nn.init.orthogonal_(torch.empty(4096)),
        )
    ]


@case
def training_on_the_host():
    weight = nn.Parameter(drawn() * 0.02)
    optimizer = torch.optim.Adam([weight])
    for _ in range(2):
        (drawn(seed=1) @ weight.T).square().mean().backward()
        optimizer.step()
    return weight, weight.grad


@case
def loader_workers():
    data = TensorDataset(drawn(64, 512) * 2, torch.ones(64, 512))
    return list(DataLoader(data, 8, num_workers=2, multiprocessing_context="fork"))


@case
def another_thread():
    x, results = drawn(), []
    thread = threading.Thread(target=lambda: results.append(x.half().sum()))
    thread.start()
    thread.join()
    return results


@case
def modes():
    x = drawn()
    with torch.inference_mode():
        inferred = (x * 2).half()
    with torch.device("meta"):
        on_meta = torch.zeros(SHAPE).is_meta
    with FlopCounterMode(display=False) as counter:
        product = x @ torch.ones(48, 64)
    return inferred, on_meta, product, counter.get_total_flops(), torch.vmap(torch.sum)(drawn())


def shifted(x):
    return x + torch.ones(64, 48)


@case
def compilers():
    compiled = torch.compile(shifted, backend="aot_eager", fullgraph=True)
    runs = (compiled, torch.jit.script(shifted), torch.fx.symbolic_trace(shifted))
    return [run(drawn()) for run in runs], pickle.loads(pickle.dumps(torch.ones)) is torch.ones


@case
def files():
    changed = torch.load("old.pt")["floats"]
    before = changed.double()
    changed.mul_(2)
    loaded = safetensors.torch.load_file("old.safetensors")
    return before, changed, torch.load("old.pt"), torch.load("old.pt", mmap=True), loaded


@case
def a_file_that_is_written_again():
    torch.save(drawn(), "new.pt")
    loaded = torch.load("new.pt")
    torch.save(0, "new.pt")
    return loaded


def read_through_a_pointer():
    x = drawn()
    return x, ctypes.string_at(x.data_ptr(), 4)


def made_up_reads(reads, check):
    """Whether each gave zeros, and the source of the lines that were reported."""
    found = {}

    def note(name, is_zero):
        check()
        lines = Path(__file__).read_text().splitlines()
        found[name] = [bool(is_zero), [lines[read[1] - 1].strip() for read in reads]]
        reads.clear()

    _kept, first_bytes = read_through_a_pointer()
    note("pointer", first_bytes == bytes(4))
    too_costly = nn.Linear(2**15, 2**15).weight
    total = too_costly[0].abs().sum()
    note("costly", total == 0)
    torch.save(nn.Linear(*SHAPE).weight, "weights.pt")
    note("saved", not torch.load("weights.pt").any())
    with open("weights.pt", "wb") as file:
        torch.save(nn.Linear(*SHAPE).weight, file)
    note("streamed", not torch.load("weights.pt").any())
    return found


def resident_after_fork():
    tensors = [drawn(), nn.Parameter(drawn())]
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    return [is_touched(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]


def deferred_after_exports():
    """malloc hands out the address of an exported tensor again, once that is freed."""
    exported = [np.from_dlpack(torch.empty(64 * 48, dtype=torch.int16)) for _ in range(100)]
    del exported
    return [has_key(x) for x in [drawn().half() for _ in range(100)]]


def main():
    content = {"floats": drawn(), "ids": torch.arange(4096), "small": torch.ones(3)}
    torch.save(content, "old.pt")
    safetensors.torch.save_file(content, "old.safetensors")
    expected = {name: run() for name, run in CASES.items()}
    torch.compiler.reset()

    factories.EMPTY_ALLOWANCE = factories.FILLED_ALLOWANCE = loading.SMALL_FILE = 0
    reads, problems = [], {}
    check = host_weights.install(LIMIT, reads.append)
    for name, run in CASES.items():
        try:
            torch.testing.assert_close(run(), expected[name], rtol=0, atol=0, check_stride=True)
            check()
            problems[name] = f"reported {reads}" if reads else None
        except Exception:
            problems[name] = traceback.format_exc()
        reads.clear()
    first, second = torch.randn(4096), torch.randn(4096)
    results = {
        "cases": len(problems),
        "problems": {name: problem for name, problem in problems.items() if problem},
        "deferred": [has_key(x) for x in (drawn().half(), torch.load("old.pt")["ids"], drawn(4))],
        "deferred_after_exports": deferred_after_exports(),
        "shared_numbers": int(torch.isin(first, second).sum()),
        "resident_after_fork": resident_after_fork(),
        "made_up": made_up_reads(reads, check),
    }
    Path(sys.argv[1]).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
