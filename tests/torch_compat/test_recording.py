"""Fails on a torch that has moved something private that the recorder leans on."""

import ast
import importlib.util
from pathlib import Path

import pytest
import torch
from torch import nn

from pytest_torchmem.torch_compat import profiler
from pytest_torchmem.torch_compat.autograd import saved_tensor_hooks_active
from pytest_torchmem.torch_compat.dispatcher import bind_to_schema, name_if_operator, overload_of
from pytest_torchmem.torch_compat.modules import own_buffers, own_children, own_parameters
from pytest_torchmem.torch_compat.tensors import coo_parts, mkldnn_extent, unwrap
from pytest_torchmem.torch_compat.traced_functions import PLAIN_CALLERS, TRACED_FUNCTIONS


def source_of(module):
    """Without importing it, which for the compiler takes seconds."""
    path = Path(torch.__file__).parent.parent.joinpath(*module.split("."))
    return (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")


@pytest.mark.parametrize(("module", "function"), TRACED_FUNCTIONS)
def test_each_traced_function_exists(module, function):
    tree = ast.parse(source_of(module))
    assert function in {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}


@pytest.mark.parametrize("prefix", PLAIN_CALLERS)
def test_each_plain_caller_exists(prefix):
    assert importlib.util.find_spec(prefix.rstrip("."))


def test_the_profiler_nests_allocations_in_operators():
    x = torch.ones(3, 5, requires_grad=True)
    profiler.start(shapes=True)
    assert profiler.is_in_use()
    with profiler.record_range("marker"):
        pass
    x.exp().sum().backward()
    marker, exp, *rest = profiler.stop().experimental_event_tree()
    assert not profiler.is_in_use()
    assert (marker.name, exp.name, exp.tag) == ("marker", "aten::exp", profiler.OPERATOR_TAG)
    assert exp.extra_fields.scope == profiler.OPERATOR_SCOPE
    assert exp.extra_fields.inputs[0].sizes == [3, 5]
    (allocation,) = exp.children
    assert allocation.name == profiler.ALLOCATION_NAME
    assert allocation.extra_fields.alloc_size == 3 * 5 * 4
    (node,) = [event for event in rest if event.name == profiler.NODE_PREFIX + "ExpBackward0"]
    assert node.extra_fields.sequence_number == exp.extra_fields.sequence_number
    assert profiler.NODE_PREFIX + profiler.LEAF_NODE in {event.name for event in rest}


def test_saved_tensor_hooks_can_be_seen():
    with torch.autograd.graph.save_on_cpu():
        assert saved_tensor_hooks_active()
    assert not saved_tensor_hooks_active()


def test_a_modules_own_parts():
    model = nn.Sequential(nn.BatchNorm1d(2))
    assert own_children(model) == [("0", model[0])]
    assert own_parameters(model) == []
    assert len(own_parameters(model[0])) == 2
    assert len(own_buffers(model[0])) == 3


def test_the_memory_behind_special_tensors():
    x, seen = torch.ones(2, 3), []
    torch.vmap(lambda row: seen.append(unwrap(row)) or row)(x)
    assert seen[0] is x
    assert [part.numel() for part in coo_parts(x.to_sparse())] == [2 * 6, 6]
    if torch.backends.mkldnn.is_available():
        assert mkldnn_extent(x.to_mkldnn())[1] == 6 * 4


def test_operators_have_names_and_schemas():
    assert name_if_operator(torch.ops.aten.add.Tensor) == "aten::add"
    assert overload_of(torch.ops.aten.add.Tensor) == "Tensor"
    bound = bind_to_schema("aten::add", "Tensor", ["a"], {"other": "b"})
    assert bound == (("a", "b"), {"alpha": 1})
