"""What this CPU can do, as torch sees it."""

import torch


def onednn_has(dtype: torch.dtype) -> bool:
    """Whether oneDNN has kernels for bfloat16, or for float16."""
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return False
    if dtype is torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
