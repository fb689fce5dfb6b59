"""The order in which torch tries its attention kernels."""

from typing import Any

import torch
from torch.nn.attention import SDPBackend

_C: Any = torch._C
_UNTOUCHED = ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH", "CUDNN_ATTENTION"]


def chosen_priority() -> list[SDPBackend] | None:
    """That of ``sdpa_kernel(..., set_priority=True)``; ``None`` if it is torch's initial one."""
    order = [SDPBackend(number) for number in _C._get_sdp_priority_order()]
    return None if [backend.name for backend in order[:4]] == _UNTOUCHED else order
