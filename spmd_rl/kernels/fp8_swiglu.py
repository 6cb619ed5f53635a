"""SwiGLU and its gradient, written straight in FP8. That spares writing an MLP's widest tensors, and reading them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.fp8 import FP8, Rows, divided, round_rows, scale_for

WIDEST = 2**14  # a row's scale depends on all of it, so one block of threads must hold it


def rounded_swiglu(mixed: Tensor) -> Rows:
    """Return the SiLU of each row's first half, times its second."""
    if mixed.is_cuda:
        return launch(mixed, None)
    gate, up = mixed.float().chunk(2, 1)
    return round_rows(gate * gate.sigmoid() * up)


def rounded_swiglu_gradient(mixed: Tensor, d_output: Tensor) -> Rows:
    """Return the gradient of `mixed`."""
    if mixed.is_cuda:
        return launch(mixed, d_output)
    gate, up = mixed.float().chunk(2, 1)
    opening = gate.sigmoid()
    slope = d_output * opening
    return round_rows(torch.cat([slope * up * (1 + gate * (1 - opening)), slope * gate], 1))


def launch(mixed: Tensor, d_output: Tensor | None) -> Rows:
    count = len(mixed)
    width = mixed.shape[1] // 2
    values = mixed.new_empty(count, width if d_output is None else 2 * width, dtype=FP8)
    rows = Rows(values, mixed.new_empty(count, dtype=torch.float32))
    padded = triton.next_power_of_2(width)
    _rounded_swiglu[(count,)](*rows, mixed, d_output, width, padded, num_warps=min(max(padded // 512, 1), 16))
    return rows


@triton.jit
def _rounded_swiglu(
    values: tl.tensor,
    scales: tl.tensor,
    mixed: tl.tensor,
    d_output: tl.tensor | None,  # with it, this is the backward pass
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    unit = tl.arange(0, PADDED)
    place = token * 2 * WIDTH + unit
    is_valid = unit < WIDTH
    gate = tl.load(mixed + place, is_valid, 0.0).to(tl.float32)
    up = tl.load(mixed + place + WIDTH, is_valid, 0.0).to(tl.float32)
    opening = tl.sigmoid(gate)
    if d_output is None:
        output = gate * opening * up
        scale = scale_for(tl.max(tl.abs(output)))
        tl.store(values + token * WIDTH + unit, divided(output, scale), is_valid)
    else:
        slope = tl.load(d_output + token * WIDTH + unit, is_valid, 0.0) * opening
        d_gate = slope * up * (1 + gate * (1 - opening))
        d_up = slope * gate
        scale = scale_for(tl.max(tl.maximum(tl.abs(d_gate), tl.abs(d_up))))
        tl.store(values + place, divided(d_gate, scale), is_valid)
        tl.store(values + place + WIDTH, divided(d_up, scale), is_valid)
    tl.store(scales + token, scale)
