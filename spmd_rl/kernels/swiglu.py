"""SwiGLU, with each value read and written once. torch's compiler reads them twice for the two halves' gradients."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.chaining import chained, take_over

_UNITS = 1024  # in one block of threads


def swiglu(mixed: Tensor) -> Tensor:
    """The SiLU of the last dimension's first half, times its second."""
    return _SwiGLU.apply(mixed.contiguous())


def chained_swiglu(mixed: Tensor) -> Tensor:
    """The same within a decode step."""
    _launch(mixed, output := mixed.new_empty(len(mixed), mixed.shape[1] // 2), None, is_chained=True)
    return output


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mixed: Tensor) -> Any:
        output = mixed.new_empty(*mixed.shape[:-1], mixed.shape[-1] // 2)
        _launch(mixed, output, None)
        ctx.save_for_backward(mixed)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Any:
        (mixed,) = ctx.saved_tensors
        _launch(mixed, d_output.contiguous(), d_mixed := torch.empty_like(mixed))
        return d_mixed


def _launch(mixed: Tensor, output: Tensor, d_mixed: Tensor | None, is_chained: bool = False) -> None:
    width, options = output.shape[-1], chained(mixed.device, is_chained)
    _swiglu[(output.numel() // width * triton.cdiv(width, _UNITS),)](mixed, output, d_mixed, width, _UNITS, **options)


@triton.jit
def _swiglu(
    mixed: tl.tensor,
    output: tl.tensor,
    d_mixed: tl.tensor,
    WIDTH: tl.constexpr,
    UNITS: tl.constexpr,
    IS_CHAINED: tl.constexpr,
) -> None:
    """With `d_mixed` it is the backward pass, and `output` holds the output's gradient."""
    parts = tl.cdiv(WIDTH, UNITS)
    token, unit = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * UNITS + tl.arange(0, UNITS)
    place, is_held = token * 2 * WIDTH + unit, unit < WIDTH
    take_over(IS_CHAINED)
    gate, up = tl.load(mixed + place, is_held).to(tl.float32), tl.load(mixed + place + WIDTH, is_held).to(tl.float32)
    opening = tl.sigmoid(gate)
    if d_mixed is None:
        tl.store(output + token * WIDTH + unit, gate * opening * up, is_held)
    else:
        slope = tl.load(output + token * WIDTH + unit, is_held) * opening
        tl.store(d_mixed + place, slope * up * (1 + gate * (1 - opening)), is_held)
        tl.store(d_mixed + place + WIDTH, slope * gate, is_held)
