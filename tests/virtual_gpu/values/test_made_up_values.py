"""What cannot be computed is harmless, and is never read without a report."""

import psutil
import pytest
import torch
from torch import nn

from pytest_torchmem.virtual_gpu.values import DEFAULT_LIMIT, INDEX_FACTOR

pytestmark = pytest.mark.cuda
LARGE = DEFAULT_LIMIT // 4 + 1


def made_up(*shape):
    return torch.ones(LARGE, device="cuda")[: torch.Size(shape).numel()].view(shape) + 0


@pytest.fixture
def is_true(reads):
    def is_true(tensor):
        reads.clear()
        tensor.cpu()
        return not reads

    return is_true


READS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x.sum() > 0),
    "tolist": lambda x: x.tolist(),
    "cast to the host": lambda x: x.to("cpu", torch.float64),
    "copy to the host": lambda x: torch.empty(4, pin_memory=True).copy_(x, non_blocking=True),
    "foreach copy": lambda x: torch._foreach_copy_([torch.empty(4)], [x]),
    "storage": lambda x: x.untyped_storage().cpu(),
    "print": lambda x: str(x),
    "equal": lambda x: torch.equal(x, x + 1),
    "allclose": lambda x: torch.allclose(x, x),
    "nonzero": lambda x: x.nonzero(),
    "boolean index": lambda x: x[x > 0],
    "masked_select": lambda x: x.masked_select(x > 0),
    "unique": lambda x: x.unique(),
    "bincount": lambda x: x.long().bincount(),
    "repeat_interleave": lambda x: x.repeat_interleave(x.long()),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_is_reported_with_its_line(read, reads):
    read(made_up(4))
    assert set(reads) == {(__file__, read.__code__.co_firstlineno)}


def test_arithmetic_and_sampling_are_no_reads(reads):
    x = made_up(2, 8)
    x[x.argmax(1) % 2].softmax(1).multinomial(1)
    assert reads == []


@pytest.mark.parametrize(
    ("dtype", "limit"),
    [(torch.float32, DEFAULT_LIMIT), (torch.int64, INDEX_FACTOR * DEFAULT_LIMIT)],
)
def test_values_end_at_the_limit(dtype, limit, is_true):
    count = limit // dtype.itemsize
    assert is_true(torch.ones(count, dtype=dtype, device="cuda").sum())
    assert not is_true(torch.ones(count + 1, dtype=dtype, device="cuda").sum())


SOURCES = {
    "slice of a constant": lambda: torch.zeros(LARGE, device="cuda")[:2],
    "slice of an upload": lambda: torch.ones(LARGE).cuda()[:2],
    "large result": lambda: (column := torch.ones(1024, 1, device="cuda")) @ column.T,
    "uninitialized": lambda: torch.empty(4, device="cuda"),
    "arithmetic": lambda: (made_up(4) * 2).long() + torch.ones(4, device="cuda"),
    "updated in place": lambda: torch.ones(4, device="cuda").add_(made_up(4)),
    "bad index": lambda: torch.ones(4, device="cuda")[torch.tensor([4], device="cuda")],
    "no equivalent": lambda: torch.batch_norm_stats(torch.ones(2, 2, device="cuda"), 1e-5)[0],
    "sparse": lambda: torch.eye(3, device="cuda").to_sparse().to_dense(),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_what_is_made_up(source, is_true):
    assert not is_true(source())


def test_running_statistics_of_a_large_input_are_made_up(is_true):
    norm = nn.BatchNorm2d(1).cuda()
    norm(torch.ones(LARGE, 1, 1, 1, device="cuda"))
    assert not is_true(norm.running_mean)
    assert is_true(norm.weight)


def test_overwriting_makes_true_what_it_covers(is_true):
    x = made_up(2, 4)
    x[:, 0] = 7
    assert (is_true(x[:, 0]), is_true(x)) == (True, False)
    x[:, 1:] = 7
    assert is_true(x)
    x[1].copy_(made_up(4))
    assert (is_true(x[0]), is_true(x[1]), x[0].tolist()) == (True, False, [7] * 4)


def test_the_next_tensor_at_an_address_inherits_nothing(is_true):
    address = torch.empty(4, device="cuda").data_ptr()
    for make, expected in ((torch.ones, True), (torch.empty, False), (torch.ones, True)):
        x = make(4, device="cuda")
        assert (x.data_ptr(), is_true(x)) == (address, expected)
        del x


def test_a_write_through_dlpack_reaches_the_tensor_that_owns_the_memory(is_true):
    owner = torch.ones(256, device="cuda")
    borrowed = torch.from_dlpack(owner[128:])
    assert not is_true(borrowed)
    assert (is_true(owner), owner.sum().item()) == (True, 256)
    borrowed.zero_()
    assert not is_true(owner)


def test_compiled_code_makes_up_its_results_and_leaves_its_inputs(is_true):
    source, total = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda")
    compiled = torch.compile(lambda x, total: total.add_(x).sin())
    for _ in range(2):  # Later calls take a shorter way to the kernel.
        result = compiled(source, total.zero_())
        assert [is_true(one) for one in (source, total, result)] == [True, False, False]


def test_a_large_tensor_does_not_spoil_its_list(is_true):
    tensors = [torch.ones(LARGE, device="cuda"), torch.ones(2, device="cuda")]
    torch._foreach_mul_(tensors, [2, 3])
    large, small = torch._foreach_norm(tensors, 1)
    assert (is_true(large), is_true(small), small.item()) == (False, True, 2 * 3)


@pytest.mark.usefixtures("reads")
def test_made_up_numbers_are_finite():
    x = made_up(16)
    assert ((x - x).log() + x / 0 + (-x).sqrt()).isfinite().all()
    for count in (LARGE, INDEX_FACTOR * DEFAULT_LIMIT + 1):
        large = torch.ones(count, device="cuda")
        assert large.isfinite().all()
        assert not large.isnan().any()


@pytest.mark.usefixtures("reads")
@pytest.mark.parametrize("tokens", [64, LARGE // 8 + 1])
def test_made_up_routing_adds_up_and_reaches_every_expert(tokens):
    logits = torch.ones(8 * LARGE, device="cuda")[: 8 * tokens].view(tokens, 8) + 0
    counts = logits.softmax(1).topk(2).indices.flatten().bincount().tolist()
    assert (len(counts), sum(counts)) == (8, 2 * tokens)
    assert min(counts) > 0


@pytest.mark.usefixtures("reads")
def test_a_large_tensor_never_decides_on_a_garbage_size():
    large = torch.ones(2, LARGE, device="cuda")
    assert large.nonzero().shape == (0, 2)
    assert [one.shape for one in large.unique(return_inverse=True)] == [(1,), (2, LARGE)]
    assert large.unique(dim=1).shape == (2, 1)


@pytest.mark.usefixtures("reads")
def test_a_scaler_does_not_skip_a_made_up_step():
    model = nn.Linear(1024, 1024, device="cuda")
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.GradScaler(init_scale=2.0**16)
    with torch.autocast("cuda"):
        loss = model(torch.ones(4, 1024, device="cuda")).float().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (len(optimizer.state), scaler.get_scale()) == (2, 2**16)


def test_large_tensors_cost_no_host_memory():
    def step(width):
        model = nn.Linear(width, width, device="cuda")
        model(torch.randn(width, width, device="cuda")).clone().sum().backward()
        torch.optim.Adam(model.parameters()).step()

    step(8)
    before = psutil.Process().memory_info().rss
    step(2**14)  # A GiB for each tensor.
    assert psutil.Process().memory_info().rss - before < 2**25


def test_a_replayed_graph_makes_up_what_it_writes(is_true):
    total, one = torch.zeros(2, device="cuda"), torch.ones(2, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total += one
    assert is_true(total.zero_())
    graph.replay()
    assert (is_true(total), is_true(one)) == (False, True)


def test_a_triton_kernel_makes_up_its_arguments(is_true):
    triton = pytest.importorskip("triton")

    @triton.jit
    def store_one(target):
        target += 1

    zeros = torch.zeros(1, device="cuda")
    store_one[(1,)](zeros)
    assert not is_true(zeros)
