import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": size}) for size in (256, 1024)], key=["count"])
@triton.jit
def double(source, target, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, 2 * tl.load(source + places, places < count), places < count)


source = torch.randn(2**28, device="cuda")
target = torch.empty_like(source)
double[lambda meta: (triton.cdiv(2**28, meta["BLOCK"]),)](source, target, 2**28)
