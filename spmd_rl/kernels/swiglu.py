"""SwiGLU, with each value read and written once. torch's compiler reads them twice for the two halves' gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.chaining import chaining_options, take_over
from spmd_rl.kernels.plain import AutogradContext

_UNITS = 1024  # in one block of threads


def swiglu(mixed: Tensor) -> Tensor:
    """Return the SiLU of the last dimension's first half, times its second."""
    return _SwiGLU.apply(mixed.contiguous())


def chained_swiglu(mixed: Tensor) -> Tensor:
    """Compute `swiglu` with no backward pass, as a link in a decode step's chain of kernels."""
    output = mixed.new_empty(len(mixed), mixed.shape[1] // 2)
    _launch(mixed, output, None, is_chained=True)
    return output


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, mixed: Tensor) -> Tensor:
        output = mixed.new_empty(*mixed.shape[:-1], mixed.shape[-1] // 2)
        _launch(mixed, output, None)
        ctx.save_for_backward(mixed)
        return output

    @staticmethod
    def backward(ctx: AutogradContext, d_output: Tensor) -> Tensor:
        (mixed,) = ctx.saved_tensors
        d_mixed = torch.empty_like(mixed)
        _launch(mixed, d_output.contiguous(), d_mixed)
        return d_mixed


def _launch(mixed: Tensor, output: Tensor, d_mixed: Tensor | None, is_chained: bool = False) -> None:
    width = output.shape[-1]
    options = chaining_options(mixed.device, is_chained)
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
    token = (tl.program_id(0) // parts).to(tl.int64)
    unit = tl.program_id(0) % parts * UNITS + tl.arange(0, UNITS)
    place = token * 2 * WIDTH + unit
    is_valid = unit < WIDTH
    take_over(IS_CHAINED)
    gate = tl.load(mixed + place, is_valid).to(tl.float32)
    up = tl.load(mixed + place + WIDTH, is_valid).to(tl.float32)
    opening = tl.sigmoid(gate)
    if d_mixed is None:
        tl.store(output + token * WIDTH + unit, gate * opening * up, is_valid)
    else:
        slope = tl.load(output + token * WIDTH + unit, is_valid) * opening
        tl.store(d_mixed + place, slope * up * (1 + gate * (1 - opening)), is_valid)
        tl.store(d_mixed + place + WIDTH, slope * gate, is_valid)
