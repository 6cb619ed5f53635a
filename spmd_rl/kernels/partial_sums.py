"""A norm's backward kernel leaves its weight's gradient in parts, one for each block of threads. This adds them up."""

import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.plain import added_to_buffer

_PARTS = 256  # that a block of threads reads at a time
_COLUMNS = 16


def weight_gradient(weight: Tensor, parts: Tensor) -> Tensor | None:
    """Return what autograd is to get for a vector whose gradient is the sum of the fp32 `parts` [parts, size].

    A weight that has an fp32 buffer gets the sum added there, unrounded.
    """
    if not weight.requires_grad:
        return None
    buffer = getattr(weight, "main_grad", None)
    if buffer is None:
        return parts.sum(0).to(weight.dtype)
    count, size = parts.shape
    _add_parts[(triton.cdiv(size, _COLUMNS),)](buffer, parts, count, parts.stride(0), size, _PARTS, _COLUMNS)
    return added_to_buffer(weight)


@triton.jit(do_not_specialize=["count"])
def _add_parts(
    total: tl.tensor,
    parts: tl.tensor,
    count: tl.int32,
    stride: tl.int32,
    size: tl.int32,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    before = tl.load(total + column, column < size)
    sums = tl.zeros([PARTS, COLUMNS], tl.float32)
    for start in range(0, count, PARTS):
        part = start + tl.arange(0, PARTS)[:, None]
        sums += tl.load(parts + part * stride + column[None, :], (part < count) & (column < size)[None, :], 0.0)
    tl.store(total + column, before + tl.sum(sums, 0), column < size)
