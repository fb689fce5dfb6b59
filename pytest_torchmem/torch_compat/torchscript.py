"""What freezing hides in a TorchScript graph: its weights, and the convolutions of oneDNN."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pytest_torchmem.torch_compat.dispatcher import find_operator

_C: Any = torch._C
_CONSTANTS = ("prim::Constant", "prim::ConstantMKLDNNTensor")
HIDDEN_CONVOLUTION = "prim::mkldnn_convolution"
"""``optimize_for_inference`` makes these. They bypass the dispatcher, and so the profiler."""


def constants_of(module: nn.Module) -> list[Tensor]:
    """The tensors that are part of a frozen module's code."""
    nodes = (
        n for graph in _graphs(module) for kind in _CONSTANTS for n in graph.findAllNodes(kind)
    )
    values = (_constant(node) for node in nodes)
    parts = (part for value in values for part in (value if type(value) is list else [value]))
    return [part for part in parts if isinstance(part, Tensor)]


def hides_convolutions(module: nn.Module) -> bool:
    return any(graph.findNode(HIDDEN_CONVOLUTION) for graph in _graphs(module))


def hidden_convolutions(
    module: Any, args: Sequence[object], kwargs: dict[str, object]
) -> list[tuple[Any, ...]]:
    """The arguments of each that a call will run. Raises if they do not follow from shapes."""
    declared = module.forward.schema.arguments[1:]
    rest = [kwargs.get(one.name, one.default_value) for one in declared[len(args) :]]
    run = _MetaRun()
    run.block(module.forward.graph, [None, *map(_on_meta, [*args, *rest])])
    return run.convolutions


def _graphs(module: Any) -> Iterator[Any]:
    compiled = vars(module).get("_c") if isinstance(module, torch.jit.ScriptModule) else None
    if compiled is None:
        return
    # Freezing removes every attribute that it is not told to keep.
    if not (
        compiled.hasattr("training") and (module._modules.items() or module._parameters.items())
    ):
        yield from (compiled._get_method(name).graph for name in compiled._method_names())


def _constant(node: Any) -> Any:
    if node.hasAttribute("value") and node.kindOf("value") == "t":
        return node.t("value")
    is_object = isinstance(node.output().type(), _C.ClassType) or "Function" in str(
        node.output().type()
    )
    return None if is_object else node.output().toIValue()


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return type(value)(map(_on_meta, value)) if type(value) in (list, tuple) else value


class _MetaRun:
    """Runs a graph on meta tensors, which have shapes and no data."""

    def __init__(self) -> None:
        self.convolutions: list[tuple[Any, ...]] = []
        self._values: dict[int, Any] = {}

    def block(self, block: Any, inputs: Sequence[Any]) -> list[Any]:
        self._assign(block.inputs(), inputs)
        for node in block.nodes():
            self._assign(node.outputs(), self._node(node, self._read(node.inputs())))
        return self._read(block.outputs())

    def _assign(self, names: Iterator[Any], values: Sequence[Any]) -> None:
        self._values.update(zip((name.unique() for name in names), values, strict=True))

    def _read(self, names: Iterator[Any]) -> list[Any]:
        return [self._values[name.unique()] for name in names]

    def _node(self, node: Any, inputs: list[Any]) -> Sequence[Any]:
        kind: str = node.kind()
        if kind in _CONSTANTS:
            return [_on_meta(_constant(node))]
        if kind == HIDDEN_CONVOLUTION:
            *first, groups = inputs
            self.convolutions.append((*first, False, [0], groups))
            return [torch.convolution(*self.convolutions[-1])]
        if kind in ("aten::to_mkldnn", "aten::to_dense") or kind.startswith("prim::MKLDNN"):
            return inputs[:1]
        match kind:
            case "prim::BroadcastMKLDNNTensors":
                return list(torch.broadcast_tensors(*inputs))  # type: ignore[no-untyped-call]
            case "prim::ListConstruct" | "prim::TupleConstruct":
                return [inputs]
            case "prim::ListUnpack" | "prim::TupleUnpack":
                return list(inputs[0])
            case "prim::If":
                return self.block(list(node.blocks())[0 if inputs[0] else 1], [])
        declared = _C.parse_schema(node.schema()).arguments
        named = {one.name: value for one, value in zip(declared, inputs, strict=True)}
        if "device" in named:
            named["device"] = "meta"
        result = find_operator(kind)(**named)
        return [result] if node.outputsSize() == 1 else result or ()
