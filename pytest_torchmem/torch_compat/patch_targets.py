"""The private functions and lists of torch that ``simulate`` patches, as (owner, attribute)."""

import sys
from importlib import import_module
from typing import Any

import torch

_OPTIMIZER: Any = import_module("torch.optim.optimizer")
PARSE_TO = (torch._C._nn, "_parse_to")
TRUNCATED_NORMAL = (torch.nn.init, "_no_grad_trunc_normal_")


def optimizers_device_lists() -> list[tuple[object, str]]:
    """The functions that say where ``foreach`` and ``capturable`` work, wherever they are used."""
    capturable = "_get_capturable_supported_devices"
    modules = [sys.modules[name] for name in list(sys.modules) if name.startswith("torch.optim.")]
    return [
        (_OPTIMIZER, "_get_foreach_kernels_supported_devices"),
        *((module, capturable) for module in modules if hasattr(module, capturable)),
    ]


def compiler_entry() -> tuple[object, str]:
    """Compiled code calls this with its compiler as it starts; other code, with nothing."""
    return import_module("torch._dynamo.eval_frame"), "_callback_from_stance"


def foreach_type_lists() -> list[list[Any]]:
    """Optimizers and gradient clipping loop over tensors of any type that is not in these."""
    return [owner._foreach_supported_types for owner in (_OPTIMIZER, torch.utils._foreach_utils)]
