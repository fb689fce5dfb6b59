"""Each private torch API that running without data leans on still does what we expect."""

import importlib
import inspect

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_torchmem.simulation.patches import autocast
from pytest_torchmem.torch_compat import patch_targets
from pytest_torchmem.torch_compat.attention import chosen_priority
from pytest_torchmem.torch_compat.autograd import latest_sequence, running_node
from pytest_torchmem.torch_compat.dispatcher import (
    PADDING_CHECK,
    can_decompose,
    decompose,
    find_operator,
    is_composite,
    name_of,
    named_arguments,
    only_changes_views,
    overriding_kernels,
    written_by,
)
from pytest_torchmem.torch_compat.distributed import SHAPE_INFERENCE, distributed_parts
from pytest_torchmem.torch_compat.modes import (
    NEEDS_VALUES,
    DispatchMode,
    FakeTensor,
    FakeTensorMode,
    belongs_to,
    without_dispatch_modes,
)
from pytest_torchmem.torch_compat.modules import has_forward_hooks, state_tables
from pytest_torchmem.torch_compat.tensors import map_tensors
from pytest_torchmem.torch_compat.traced_functions import ENGINE_CALL, SAFE_ANSWERS

aten = torch.ops.aten


class Names(DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(name_of(operator))
        return operator(*args, **kwargs or {})


def test_fake_tensors():
    mode, meta = FakeTensorMode(allow_non_fake_inputs=True), torch.empty(4, device="meta")
    fake = FakeTensor(mode, meta, torch.device("cpu"))
    assert (fake.device.type, fake.untyped_storage()) == ("cpu", meta.untyped_storage())
    assert belongs_to(fake, mode)
    assert not belongs_to(fake, FakeTensorMode(allow_non_fake_inputs=True))
    for needs_values in (fake.sum().item, fake.nonzero):
        with pytest.raises(NEEDS_VALUES) as caught:
            needs_values()
        assert name_of(caught.value.func).startswith("aten::")


def test_the_order_of_attention_kernels():
    assert chosen_priority() is None
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True):
        assert chosen_priority()[:2] == [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]


def test_a_tensor_that_is_loaded_without_data_knows_its_origin(tmp_path):
    whole = torch.ones(8)
    torch.save([whole, whole[:2], torch.ones(8)], tmp_path / "tensors.pt")
    with FakeTensorMode():
        loaded = torch.load(tmp_path / "tensors.pt")
    first, part, other = map(patch_targets.origin_in_checkpoint, loaded)
    assert first == part != other
    assert first[0] == "cpu"


def test_dispatch_modes_can_be_switched_off():
    with Names() as names:
        torch.ones(1)
        with without_dispatch_modes():
            torch.zeros(1)
    assert names.seen == ["aten::ones"]


def test_tensors_are_mapped_inside_containers():
    assert map_tensors(len, {"a": (torch.ones(3), 1)}) == {"a": (3, 1)}


def test_composite_operators():
    operators = aten.linear.default, aten._trilinear.default, aten.mm.default
    assert list(map(can_decompose, operators)) == [True, True, False]
    assert list(map(is_composite, operators)) == [True, False, False]
    x = torch.ones(2, 2)
    with Names() as names:
        decompose(aten.linear.default, (x, x), {})
    assert names.seen == ["aten::t", "aten::mm"]


def test_arguments_are_named():
    named = named_arguments(aten.add.Tensor, (1, 2), {"alpha": 3})
    assert named == {"self": 1, "other": 2, "alpha": 3}


def test_kernels_can_be_removed():
    x = torch.ones(2)
    with overriding_kernels("AutogradCPU", {aten.outer.default: lambda left, right: left}):
        overridden = torch.outer(x, x)
    assert (overridden.shape, torch.outer(x, x).shape) == ((2,), (2, 2))


def test_a_running_node_has_the_number_of_its_operator():
    x, running = torch.ones(1, requires_grad=True), []
    y = x.exp()
    sequence = latest_sequence()
    for tensor in (y, x):
        tensor.register_hook(lambda gradient: running.append(running_node()))
    y.backward()
    assert [(node.name, node.sequence) for node in running] == [
        ("ExpBackward0", sequence),
        ("torch::autograd::AccumulateGrad", -1),
    ]
    assert running_node() is None


def test_a_modules_state_and_hooks():
    model = nn.Sequential(nn.BatchNorm1d(2))
    parameters, buffers = state_tables(model[0])
    assert (parameters["bias"], buffers["running_var"]) == (model[0].bias, model[0].running_var)
    assert not has_forward_hooks(model)
    model[0].register_forward_pre_hook(print)
    assert has_forward_hooks(model)


@pytest.mark.parametrize(("module", "function"), SAFE_ANSWERS)
def test_the_functions_that_get_a_safe_answer_exist(module, function):
    assert f"def {function}(" in inspect.getsource(importlib.import_module(module))


def test_the_padding_check_exists():
    assert find_operator(PADDING_CHECK) is not None


def test_the_operators_of_each_autocast():
    cuda, cpu = autocast.operators()
    assert aten.mm.default in cuda & cpu
    assert (aten.softmax.int in cuda - cpu, aten.avg_pool3d.default in cpu - cuda) == (True, True)


def test_what_an_operator_writes_to():
    assert written_by(aten.add_.Tensor, ("first", "second"), {}) == ["first"]
    assert written_by(aten.add.out, (1, 2), {"out": "third"}) == ["third"]
    assert only_changes_views(aten.t_.default)


def test_the_functions_that_a_simulation_replaces_exist():
    propagator = distributed_parts().propagator
    for owner, name in (
        *patch_targets.optimizers_device_lists(),
        patch_targets.PARSE_TO,
        patch_targets.compiler_entry(),
        patch_targets.TRUNCATED_NORMAL,
        *((propagator, name) for name in SHAPE_INFERENCE),
        (torch.autograd.graph, ENGINE_CALL),
    ):
        assert callable(getattr(owner, name))
