"""A Mamba-2 mixer over a packed micro-batch. Megatron's own needs two CUDA extensions and Transformer Engine."""

import math
from typing import Any

import numpy as np
import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, set_tensor_model_parallel_attributes
from torch import Tensor
from torch.nn import functional

from spmd_rl.compat.mamba_scan_alone import triton_scan
from spmd_rl.kernels import fused
from spmd_rl.model.mamba import Mamba, scan
from spmd_rl.trainer.megatron.attention import Layout

_FIRST_STEPS = 1e-3, 1e-1  # the range of the time steps of random weights


class MambaMixer(torch.nn.Module):
    """It stands where a layer's attention does. A rank holds whole groups of heads, in vLLM's order."""

    def __init__(self, config: Any, sizes: Mamba, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self.config, self._sizes, ranks = config, sizes, pg_collection.tp.size()
        self._rows = [count // ranks for count in sizes.projection_rows]
        common = {"config": config, "bias": False, "skip_bias_add": True, "tp_group": pg_collection.tp}
        hidden, rows = config.hidden_size, sum(sizes.projection_rows)
        self.in_proj = ColumnParallelLinear(hidden, rows, init_method=config.init_method, **common)

        def own(whole: Tensor) -> torch.nn.Parameter:
            return _split(whole.chunk(ranks)[pg_collection.tp.rank()].to(config.params_dtype, copy=True))

        steps = torch.empty(sizes.heads).uniform_(*map(math.log, _FIRST_STEPS)).exp()
        self.conv1d_weight = own(torch.empty(sum(sizes.conv_rows), 1, sizes.kernel).uniform_(-0.5, 0.5))
        self.conv1d_bias, self.dt_bias = own(torch.zeros(sum(sizes.conv_rows))), own(steps.expm1().log())
        self.A_log, self.D = own(torch.empty(sizes.heads).uniform_(1, 16).log()), own(torch.ones(sizes.heads))
        self.norm = _GatedNorm(own(torch.ones(sizes.width)), sizes.width // sizes.groups, config.layernorm_epsilon)
        self.out_proj = RowParallelLinear(
            sizes.width, hidden, init_method=config.output_layer_init_method, input_is_parallel=True, **common
        )

    def forward(self, hidden_states: Tensor, *_: Any, packed_seq_params: Layout, **__: Any) -> Any:
        layout, sizes, (width, *conv_rows, heads) = packed_seq_params, self._sizes, self._rows
        gate, mixed, dt = self.in_proj(hidden_states)[0].squeeze(1).split([width, sum(conv_rows), heads], 1)
        mixed = _convolved(mixed.contiguous(), layout.positions, self.conv1d_weight, self.conv1d_bias)
        x, b, c = mixed.split(conv_rows, 1)
        x, b, c = x.unflatten(1, (heads, -1)), b.unflatten(1, (-1, sizes.state)), c.unflatten(1, (-1, sizes.state))
        scanned = scan_on_gpu if x.is_cuda else scan_by_segment
        output = scanned(x, dt, -self.A_log.float().exp(), b, c, self.D, self.dt_bias, layout, sizes.chunk)
        return self.out_proj(self.norm(output.flatten(1), gate.contiguous()).unsqueeze(1))


class _GatedNorm(torch.nn.Module):
    def __init__(self, weight: torch.nn.Parameter, group_width: int, eps: float) -> None:
        super().__init__()
        self.weight, self._group_width, self._eps = weight, group_width, eps

    def forward(self, values: Tensor, gate: Tensor) -> Tensor:
        return _gated_norm(values, gate, self.weight, self._group_width, self._eps)


def scan_on_gpu(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, dt_bias: Tensor, layout: Layout, chunk: int
) -> Tensor:
    """The arguments of `scan`, for one row of packed sequences."""
    segments = (layout.positions == 0).cumsum(0, dtype=torch.int32)[None] - 1
    more = {"D": d.float(), "dt_bias": dt_bias.float(), "seq_idx": segments, "dt_softplus": True}
    return triton_scan()(x[None], dt[None], a, b[None], c[None], chunk, **more)[0]


def scan_by_segment(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, dt_bias: Tensor, layout: Layout, _: int
) -> Tensor:
    lengths = np.diff(layout.host.query_bounds).tolist()
    segments = zip(*(each[None].split(lengths, 1) for each in (x, dt, b, c)), strict=True)
    return torch.cat([scan(x, dt, a, b, c, d, dt_bias)[0][0] for x, dt, b, c in segments])


def _split(values: Tensor) -> torch.nn.Parameter:
    parameter = torch.nn.Parameter(values)
    set_tensor_model_parallel_attributes(parameter, True, 0, 1)
    return parameter


@fused
def _convolved(mixed: Tensor, positions: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Causal, channel by channel, and never reaching back before a sequence's start."""
    values, taps = mixed.float(), weight[:, 0].float()
    total = bias.float() + values * taps[:, -1]
    for lag in range(1, taps.shape[1]):
        total = total + torch.where(positions[:, None] >= lag, values.roll(lag, 0), 0) * taps[:, -1 - lag]
    return functional.silu(total).to(mixed.dtype)


@fused
def _gated_norm(values: Tensor, gate: Tensor, weight: Tensor, group_width: int, eps: float) -> Tensor:
    groups = (values.float() * functional.silu(gate.float())).unflatten(1, (-1, group_width))
    return weight * (groups * torch.rsqrt(groups.square().mean(2, keepdim=True) + eps)).flatten(1).to(values.dtype)
