"""From Hopper on, a kernel can be launched while the one before it ends. A decode step has hundreds of short ones."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

ROW_ALIGNMENT = 16  # bytes, of each row that the copy engine reads or writes
LINE = tl.constexpr(64)  # numbers of 16 bits in a line of the L2 cache
_PREFETCH = tl.constexpr("{.reg .pred q; setp.ne.b32 q, $2, 0; @q prefetch.global.L2 [$1]; mov.b32 $0, 0;}")


@functools.cache
def chaining_options(device: torch.device, is_wanted: bool = True) -> dict[str, bool]:
    """Return the keywords for the launch of a kernel that calls `take_over`."""
    is_able = is_wanted and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9
    return {"IS_CHAINED": is_able, "launch_pdl": is_able}


@functools.cache
def is_hopper(device: torch.device) -> bool:
    """The kernels' tilings were tuned on Hopper. Other cards get ones that fit into any shared memory."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def has_tiled_copies(*matrices: Tensor) -> bool:
    """Tell whether Hopper's copy engine can fetch tiles of these, for a product in 16 bits."""
    for matrix in matrices:
        if not is_hopper(matrix.device) or matrix.itemsize != 2 or not matrix.is_contiguous():
            return False
        if matrix.data_ptr() % ROW_ALIGNMENT or 2 * matrix.shape[-1] % ROW_ALIGNMENT:
            return False
    return True


@functools.cache
def count_processors(device: torch.device) -> int:
    if device.type != "cuda":
        return 3  # for the interpreter
    return torch.cuda.get_device_properties(device).multi_processor_count


@triton.jit
def prefetch(pointers: tl.tensor, mask: tl.tensor) -> None:
    """Start to load these lines into the L2 cache. A chained kernel does so before `take_over`, as the memory idles."""
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [pointers, mask.to(tl.int32)], tl.int32, is_pure=False, pack=1)


@triton.jit
def take_over(IS_CHAINED: tl.constexpr, ANNOUNCES: tl.constexpr = "after") -> None:
    """Wait for the kernel before this one to end.

    A kernel must call this before it writes anything. It must also call it before it reads the output of a kernel that
    is chained itself, or that comes just before the chain, unless a kernel between them has announced it "after".
    `ANNOUNCES` says when the next kernel may start, whose waiting threads take up room: "before" this one has waited,
    "after" that, or "later", when this one calls `announce`.
    """
    announce(IS_CHAINED and ANNOUNCES == "before")
    if IS_CHAINED:
        gdc_wait()
    announce(IS_CHAINED and ANNOUNCES == "after")


@triton.jit
def announce(IS_CHAINED: tl.constexpr) -> None:
    """Let the next kernel start, up to its own `take_over`."""
    if IS_CHAINED:
        gdc_launch_dependents()
