"""From Hopper on, a kernel can be launched while the one before it ends. A decode step has hundreds of short ones."""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@functools.cache
def chained(device: torch.device) -> dict[str, bool]:
    """Keywords for the launch of a kernel that calls `take_over`."""
    is_able = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9
    return {"IS_CHAINED": is_able, "launch_pdl": is_able}


@triton.jit
def take_over(IS_CHAINED: tl.constexpr) -> None:
    """Before a kernel writes, or reads what any other has written."""
    if IS_CHAINED:
        gdc_wait()
        gdc_launch_dependents()
