"""Code that was written for a GPU runs unchanged, or says where it needs data."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pytest_torchmem import MeasurementError, measure, measure_steps, notes, simulate
from tests.support.sizes import F32, KiB, MiB, about


def plain_model():
    return nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 128))


def test_a_plain_step_has_the_figures_layers_and_lines_of_a_real_one():
    with simulate("a100-40gb"):
        model, batch = plain_model().cuda(), torch.randn(64, 256, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters())
        with measure() as step:
            model(batch).sum().backward()
            optimizer.step()
    assert step.weights == step.gradients == (257 * 512 + 513 * 128) * F32
    assert step.optimizer == 2 * step.weights + 4 * F32
    assert step.activations == about(2 * 64 * 512 * F32)
    assert step.flops_forward == 2 * 64 * 512 * (256 + 128)
    assert step.layers["2"].flops_backward == 2 * 2 * 64 * 512 * 128
    assert step.sources["activations"][0].text == "model(batch).sum().backward()"
    assert (step.devices["cpu"].peak, step.notes[0]) == (0, notes.PREDICTED)


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.cuda(),
        lambda x: x.cuda(0),
        lambda x: x.to("cuda"),
        lambda x: x.to(0),
        lambda x: x.to(device=torch.device("cuda", 1), non_blocking=True),
    ],
)
def test_moving_copies_nothing(move):
    with simulate():
        model, x = plain_model(), torch.randn(64, 256)
        with measure() as step:
            assert move(x) is x
            assert move(model) is model
    assert step.peak == 0


def test_a_whole_training_loop_with_mixed_precision(capsys):
    data = TensorDataset(torch.randn(16, 256), torch.randint(128, (16,)))
    with simulate("t4"):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        with torch.device(device):
            model = plain_model()
        average = copy.deepcopy(model).to(device, torch.bfloat16)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler()
        total = 0.0
        with measure(average) as step:
            for x, y in DataLoader(data, 8, shuffle=True):
                with torch.autocast(device):
                    loss = nn.functional.cross_entropy(model(x.to(device)), y.cuda())
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                total += loss.item()
                torch.cuda.synchronize()
                print(f"{loss:.1f} {total / 2:.1f}")
        assert (device, scaler.get_scale()) == ("cuda", 2.0**16)
    assert step.weights == step.gradients * 3 // 2
    assert step.layers["1"].activations == 8 * 512 * 2
    assert (step.notes[:-1], capsys.readouterr().out) == ((notes.PREDICTED,), "1.0 1.0\n" * 2)


def test_a_cast_keeps_ties_attributes_and_the_optimizers_parameters():
    with simulate():
        model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 100, bias=False))
        weight = model[1].weight = model[0].weight
        weight.decays = False
        with measure(model.half()) as step:
            assert model[0].weight is model[1].weight is weight
    assert (step.weights, weight.decays) == (100 * 64 * 2, False)


def test_a_model_from_the_meta_device_takes_memory_once_it_is_placed():
    with simulate():
        model = nn.Linear(1024, 1024, bias=False, device="meta")
        assert torch.cuda.memory_allocated() == 0
        model.to_empty(device="cuda")
        assert torch.cuda.memory_allocated() == 4 * MiB


def test_a_real_tensor_is_the_hosts_until_it_is_moved_and_is_never_changed():
    batch = torch.ones(KiB)
    with simulate(), measure(batch) as step:
        moved = batch.cuda()
        batch.add_(moved)
    assert (step.peak, step.devices["cpu"].peak) == (moved.nbytes, batch.nbytes)
    assert notes.HOST_TENSOR in step.notes
    assert batch.sum() == KiB


def test_a_leak_and_a_rule_of_the_users(torchmem):
    def double(x):
        return x + x

    torchmem.register_flops(double)(lambda x: x.numel())
    history = []
    with simulate():
        x = torch.randn(KiB)
        step = measure_steps(lambda: history.append(double(x)))
    assert (step.leak, step.flops) == (KiB * F32, KiB)


def test_one_measurement_inside_another_over_many_chunks():
    with simulate(), measure() as outer:
        kept = torch.empty(KiB)
        with measure(flops=False) as inner:
            for _ in range(1000):
                torch.empty(2 * KiB)
    assert (inner.peak, inner.flops, outer.peak) == (2 * kept.nbytes, None, 3 * kept.nbytes)


def test_values_that_follow_from_constants_are_known():
    with simulate():
        positions = torch.arange(8, device="cuda").view(2, 4)
        positions[0].mul_(2)
        mask = torch.ones_like(torch.randint(5, (2, 4)))
        mask[:, 3:] = 0
        assert positions[mask.bool()].tolist() == [0, 2, 4, 4, 5, 6]
        assert torch.empty(3).fill_(2).sum().item() == 6
        assert not mask.all()


def overwritten():
    known = torch.zeros(4)
    known[1:].copy_(torch.randn(3))
    return known


@pytest.mark.parametrize(
    "needs_data",
    [
        lambda x: 1 if x.sum() > 0 else 2,
        lambda x: 1 if x.sum().item() * 2 > 0 else 2,
        lambda x: 1 if overwritten().any() else 2,
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x[: (x > 0).sum().item()],
        lambda x: torch.zeros(int(x.argmax())),
        lambda x: range(x.argsort().tolist()[0]),
        lambda x: x.numpy(),
    ],
)
def test_what_depends_on_data_is_an_error_that_names_the_line(needs_data):
    line = needs_data.__code__.co_firstlineno
    with simulate(), pytest.raises(MeasurementError, match=rf"depends on data.*\n.*\.py:{line} "):
        needs_data(torch.randn(4))


@pytest.mark.parametrize(
    ("act", "note"),
    [
        (lambda x: float(x.sum()), notes.MADE_UP_VALUE),
        (lambda x: x.cpu(), notes.OFFLOADING),
        (lambda x: x.to("cpu", non_blocking=True), notes.OFFLOADING),
        (lambda x: nn.Linear(4, 4).to("cpu"), notes.OFFLOADING),
        (lambda x: torch.empty(4, pin_memory=True).copy_(x), notes.OFFLOADING),
        (lambda x: x.cuda(1), notes.SEVERAL_GPUS),
        (lambda x: nn.Linear(4, 4).to(device=1), notes.SEVERAL_GPUS),
        (lambda x: torch.empty(4, device="cuda:1"), notes.SEVERAL_GPUS),
        (lambda x: torch.compile(torch.sin)(x), notes.COMPILE_SKIPPED),
    ],
)
def test_what_is_not_modelled_is_noted(act, note):
    with simulate(), measure() as step:
        act(torch.randn(4))
    assert note.code in [found.code for found in step.notes]


def test_code_that_was_compiled_before_the_block_is_noted_where_it_runs():
    compiled = torch.compile(torch.sin, backend="eager")
    with simulate():
        x = torch.randn(4)
        with measure() as with_it:
            compiled(x)
        with measure() as without:
            x.to(x.device).to("cuda:0").sin()
    assert (with_it.notes, without.notes) == (
        (notes.PREDICTED, notes.COMPILE_SKIPPED),
        (notes.PREDICTED,),
    )


def test_a_deep_copy_takes_each_storage_whole_and_once():
    with simulate():
        x = torch.arange(float(KiB))
        with measure() as step:
            _, second = copy.deepcopy([x[:8], x[8:16]])
        assert second.tolist() == list(range(8, 16))
    assert step.peak == KiB * F32


def test_checks_for_bad_data_pass():
    with simulate():
        mean, spread = torch.randn(2, 8)
        normal = torch.distributions.Normal(mean, spread.exp())
        assert normal.log_prob(normal.rsample()).shape == (8,)
        assert nn.functional.gaussian_nll_loss(mean, mean, spread.exp()).shape == ()


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda real: real(torch.randn(4)), "Build the model inside"),
        (lambda real: real.cuda(), "Build the model inside"),
        (lambda real: nn.LazyLinear(4), "lazy layers"),
        (lambda real: nn.parallel.DistributedDataParallel(real), "cannot be simulated"),
        (lambda real: simulate().__enter__(), "cannot run inside a simulate block"),
    ],
)
def test_what_cannot_be_simulated_is_refused(act, message):
    real = nn.Linear(4, 4)
    with simulate(), pytest.raises(MeasurementError, match=message):
        act(real)
    assert real(torch.zeros(4)).equal(real.bias)


def test_a_measurement_around_a_simulation_is_refused():
    with pytest.raises(MeasurementError, match="Measure inside"), measure(), simulate():
        pass


@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize(("kind", "states"), [("AdamW", 2), ("RMSprop", 1), ("Adamax", 2)])
def test_a_capturable_optimizer_steps(kind, states, foreach):
    with simulate():
        model = nn.Linear(1024, 1024, bias=False).cuda()
        optimizer = getattr(torch.optim, kind)(model.parameters(), capturable=True, foreach=foreach)
        with measure() as step:
            model(torch.randn(8, 1024)).sum().backward()
            optimizer.step()
    assert step.optimizer == states * 1024 * 1024 * 4 + 4  # With one step counter.


def test_the_rows_of_an_unknown_matrix_are_separate_lists():
    with simulate():
        rows = torch.randn(2, 2, 3, device="cuda").tolist()
    rows[0][0].pop()
    assert [[len(row) for row in matrix] for matrix in rows] == [[2, 3], [3, 3]]
