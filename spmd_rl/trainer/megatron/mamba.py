"""A Mamba-2 mixer over a packed micro-batch. Megatron's own needs two CUDA extensions and Transformer Engine."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from spmd_rl.compat.mamba_scan_alone import triton_scan
from spmd_rl.kernels.plain import fused
from spmd_rl.model.mamba import Mamba, scan
from spmd_rl.trainer.megatron.mixer import Mixer, Recurrence, convolved


class MambaMixer(Mixer):
    def __init__(self, config: Any, sizes: Mamba, pg_collection: Any, **_: Any) -> None:
        super().__init__(config, pg_collection.tp)
        self._sizes, self._rows = sizes, [count // pg_collection.tp.size() for count in sizes.projection_rows]
        self.in_proj = self.projection(sum(sizes.projection_rows))
        steps = self.random_steps(sizes.heads)
        self.conv1d_weight = self.own(torch.empty(sum(sizes.conv_rows), 1, sizes.kernel).uniform_(-0.5, 0.5))
        self.conv1d_bias, self.dt_bias = self.own(torch.zeros(sum(sizes.conv_rows))), self.own(steps)
        self.A_log, self.D = self.own(torch.empty(sizes.heads).uniform_(1, 16).log()), self.own(torch.ones(sizes.heads))
        self.norm = _GatedNorm(self.own(torch.ones(sizes.width)), sizes.width // sizes.groups, config.layernorm_epsilon)
        self.out_proj = self.output_projection(sizes.width)

    def mix(self, hidden_states: Tensor, row: Recurrence) -> Tensor:
        sizes, (width, *conv_rows, heads) = self._sizes, self._rows
        gate, mixed, dt = self.in_proj(hidden_states)[0].squeeze(1).split([width, sum(conv_rows), heads], 1)
        x, b, c = convolved(mixed.contiguous(), row.previous, self.conv1d_weight, self.conv1d_bias).split(conv_rows, 1)
        x, b, c = x.unflatten(1, (heads, -1)), b.unflatten(1, (-1, sizes.state)), c.unflatten(1, (-1, sizes.state))
        a, scanned = -self.A_log.float().exp(), scan_on_gpu if x.is_cuda else scan_by_segment
        output = scanned(x, dt, a, b, c, self.D, self.dt_bias, row, sizes.chunk)
        if row.bundles:
            output = output + _from_prefixes(x, functional.softplus(dt.float() + self.dt_bias.float()), a, b, c, row)
        return self.norm(output.flatten(1), gate.contiguous())


def _from_prefixes(x: Tensor, steps: Tensor, a: Tensor, b: Tensor, c: Tensor, row: Recurrence) -> Tensor:
    """The scan is linear in its state. So each segment is scanned from none, and this is what its prefix's adds."""
    logs = steps * a
    decayed = logs.double().cumsum(0)  # over the whole row, of which only differences count
    kept = (decayed - (decayed - logs)[row.firsts]).exp().to(x.dtype)  # since the segment's start
    parts, done = [], 0
    for start, tails, end in row.bundles:
        weights = ((decayed[tails - 1] - decayed[start:tails]).exp() * steps[start:tails]).to(x.dtype)
        written = (x[start:tails] * weights[..., None]).unflatten(1, (b.shape[1], -1))
        state = torch.einsum("tghp,tgn->ghpn", written, b[start:tails])
        parts += [torch.zeros_like(x[done:tails]), torch.einsum("tgn,ghpn->tghp", c[tails:end], state).flatten(1, 2)]
        done = end
    return torch.cat([*parts, torch.zeros_like(x[done:])]) * kept[..., None]


class _GatedNorm(torch.nn.Module):
    def __init__(self, weight: torch.nn.Parameter, group_width: int, eps: float) -> None:
        super().__init__()
        self.weight, self._group_width, self._eps = weight, group_width, eps

    def forward(self, values: Tensor, gate: Tensor) -> Tensor:
        return _gated_norm(values, gate, self.weight, self._group_width, self._eps)


def scan_on_gpu(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, dt_bias: Tensor, row: Recurrence, chunk: int
) -> Tensor:
    """The arguments of `scan`, for one row of packed sequences."""
    more = {"D": d.float(), "dt_bias": dt_bias.float(), "seq_idx": row.segments[None], "dt_softplus": True}
    return triton_scan()(x[None], dt[None], a, b[None], c[None], chunk, **more)[0]


def scan_by_segment(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, dt_bias: Tensor, row: Recurrence, _: int
) -> Tensor:
    lengths = np.diff(row.host.query_bounds).tolist()
    segments = zip(*(each[None].split(lengths, 1) for each in (x, dt, b, c)), strict=True)
    return torch.cat([scan(x, dt, a, b, c, d, dt_bias)[0][0] for x, dt, b, c in segments])


@fused
def _gated_norm(values: Tensor, gate: Tensor, weight: Tensor, group_width: int, eps: float) -> Tensor:
    groups = (values.float() * functional.silu(gate.float())).unflatten(1, (-1, group_width))
    return weight * (groups * torch.rsqrt(groups.square().mean(2, keepdim=True) + eps)).flatten(1).to(values.dtype)
