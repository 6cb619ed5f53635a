"""A Mamba-2 mixer over a packed micro-batch. Megatron's own needs two CUDA extensions and Transformer Engine."""

import numpy as np
import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor
from torch.nn import functional

from spmd_rl.compat.mamba_scan_alone import triton_scan
from spmd_rl.kernels.convolution import Part, convolve
from spmd_rl.kernels.plain import fused
from spmd_rl.model.mamba import Mamba, scan
from spmd_rl.trainer.megatron.mixer import Mixer, convolve_plainly, draw_time_steps
from spmd_rl.trainer.megatron.packed_params import Recurrence


class MambaMixer(Mixer):
    def __init__(
        self, config: TransformerConfig, sizes: Mamba, pg_collection: ProcessGroupCollection, **_: object
    ) -> None:
        super().__init__(config, pg_collection.tp)
        self._sizes = sizes
        self._local_rows = [count // pg_collection.tp.size() for count in sizes.projection_rows]
        channels = sum(sizes.conv_rows)
        self.in_proj = self.build_input_projection(sum(sizes.projection_rows))
        steps = draw_time_steps(sizes.heads)
        self.conv1d_weight = self.split_parameter(torch.empty(channels, 1, sizes.kernel).uniform_(-0.5, 0.5))
        self.conv1d_bias = self.split_parameter(torch.zeros(channels))
        self.dt_bias = self.split_parameter(steps)
        self.A_log = self.split_parameter(torch.empty(sizes.heads).uniform_(1, 16).log())
        self.D = self.split_parameter(torch.ones(sizes.heads))
        norm_weight = self.split_parameter(torch.ones(sizes.width))
        self.norm = _GatedNorm(norm_weight, sizes.width // sizes.groups, config.layernorm_epsilon)
        self.out_proj = self.build_output_projection(sizes.width)

    def mix(self, hidden_states: Tensor, recurrence: Recurrence) -> Tensor:
        """The letters are those of `scan`."""
        sizes = self._sizes
        width, *conv_rows, heads = self._local_rows
        projected, _ = self.in_proj(hidden_states)
        gate, mixed, dt = projected.squeeze(1).split([width, sum(conv_rows), heads], 1)
        weights = self.conv1d_weight, self.conv1d_bias
        if self.has_kernels(mixed):
            x, b, c = convolve(mixed, *weights, recurrence.links, [Part(rows) for rows in conv_rows])
        else:
            x, b, c = convolve_plainly(mixed, recurrence.previous, *weights).split(conv_rows, 1)
        x = x.unflatten(1, (heads, -1))
        b = b.unflatten(1, (-1, sizes.state))
        c = c.unflatten(1, (-1, sizes.state))
        a = -self.A_log.float().exp()

        if x.is_cuda:
            output = scan_on_gpu(x, dt, a, b, c, self.D, self.dt_bias, recurrence, sizes.chunk)
        else:
            output = scan_by_segment(x, dt, a, b, c, self.D, self.dt_bias, recurrence)
        if recurrence.bundles:
            steps = functional.softplus(dt.float() + self.dt_bias.float())
            output = output + _carry_from_prefixes(x, steps, a, b, c, recurrence)
        return self.norm(output.flatten(1), gate.contiguous())


def _carry_from_prefixes(x: Tensor, steps: Tensor, a: Tensor, b: Tensor, c: Tensor, recurrence: Recurrence) -> Tensor:
    """Return what the last state of each prefix adds to the outputs of its tails.

    The scan is linear in its state, so each segment can be scanned from no state, and this added afterwards.
    """
    log_decay = steps * a
    decayed = log_decay.double().cumsum(0)  # over the complete row, of which only differences count
    kept = (decayed - (decayed - log_decay)[recurrence.firsts]).exp().to(x.dtype)  # since the segment's start
    parts = []
    done = 0
    for bundle in recurrence.bundles:
        prefix = slice(bundle.start, bundle.tails_start)
        tails = slice(bundle.tails_start, bundle.end)
        weights = ((decayed[bundle.tails_start - 1] - decayed[prefix]).exp() * steps[prefix]).to(x.dtype)
        written = (x[prefix] * weights[..., None]).unflatten(1, (b.shape[1], -1))
        state = torch.einsum("tghp,tgn->ghpn", written, b[prefix])
        parts.append(torch.zeros_like(x[done : bundle.tails_start]))
        parts.append(torch.einsum("tgn,ghpn->tghp", c[tails], state).flatten(1, 2))
        done = bundle.end
    parts.append(torch.zeros_like(x[done:]))
    return torch.cat(parts) * kept[..., None]


def scan_on_gpu(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    dt_bias: Tensor,
    recurrence: Recurrence,
    chunk: int,
) -> Tensor:
    """Compute `scan` for one row of packed segments, each from no state, in mamba-ssm's kernels."""
    options = {"D": d.float(), "dt_bias": dt_bias.float(), "seq_idx": recurrence.segments[None], "dt_softplus": True}
    return triton_scan()(x[None], dt[None], a, b[None], c[None], chunk, **options)[0]


def scan_by_segment(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, dt_bias: Tensor, recurrence: Recurrence
) -> Tensor:
    """Compute `scan` for one row of packed segments, each from no state, in plain torch."""
    lengths = np.diff(recurrence.host.query_bounds).tolist()
    segments = [tensor[None].split(lengths, 1) for tensor in (x, dt, b, c)]
    outputs = []
    for segment_x, segment_dt, segment_b, segment_c in zip(*segments, strict=True):
        output, _ = scan(segment_x, segment_dt, a, segment_b, segment_c, d, dt_bias)
        outputs.append(output[0])
    return torch.cat(outputs)


class _GatedNorm(torch.nn.Module):
    def __init__(self, weight: torch.nn.Parameter, group_width: int, eps: float) -> None:
        super().__init__()
        self.weight = weight
        self._group_width = group_width
        self._eps = eps

    def forward(self, values: Tensor, gate: Tensor) -> Tensor:
        return _gated_norm(values, gate, self.weight, self._group_width, self._eps)


@fused
def _gated_norm(values: Tensor, gate: Tensor, weight: Tensor, group_width: int, eps: float) -> Tensor:
    groups = (values.float() * functional.silu(gate.float())).unflatten(1, (-1, group_width))
    return weight * (groups * torch.rsqrt(groups.square().mean(2, keepdim=True) + eps)).flatten(1).to(values.dtype)
