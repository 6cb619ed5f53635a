"""A gated delta net over a packed micro-batch. Megatron's own needs Transformer Engine."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from spmd_rl.batch import Ints
from spmd_rl.kernels.plain import fused
from spmd_rl.model.delta_net import DeltaNet, delta_rule, rates
from spmd_rl.trainer.megatron.mixer import Mixer, Recurrence, convolved


class DeltaNetMixer(Mixer):
    def __init__(self, config: Any, sizes: DeltaNet, pg_collection: Any, **_: Any) -> None:
        super().__init__(config, pg_collection.tp)
        self._sizes, self._rows = sizes, [count // pg_collection.tp.size() for count in sizes.conv_rows]
        self.in_proj, self.rate_proj = map(self.projection, (sum(sizes.conv_rows) + sizes.width, 2 * sizes.heads))
        self.conv1d_weight = self.own(torch.empty(sum(sizes.conv_rows), 1, sizes.kernel).uniform_(-0.5, 0.5))
        self.dt_bias = self.own(self.random_steps(sizes.heads))
        self.A_log = self.own(torch.empty(sizes.heads).uniform_(1, 16).log())
        self.norm, self.out_proj = _GatedNorm(config, sizes.head_dim), self.output_projection(sizes.width)

    def mix(self, hidden_states: Tensor, row: Recurrence) -> Tensor:
        sizes, rows = self._sizes, self._rows
        mixed, gate = self.in_proj(hidden_states)[0].squeeze(1).split([sum(rows), rows[-1]], 1)
        parts = convolved(mixed.contiguous(), row.previous, self.conv1d_weight, None).split(rows, 1)
        heads = (
            x.unflatten(1, (-1, size)) for x, size in zip(parts, (*[sizes.key_dim] * 2, sizes.head_dim), strict=True)
        )
        b, a = self.rate_proj(hidden_states)[0].squeeze(1).chunk(2, 1)
        return self.norm(_from_prefixes([*heads, *rates(b, a, self.A_log, self.dt_bias)], row), gate.contiguous())


def _from_prefixes(given: list[Tensor], row: Recurrence) -> Tensor:
    """First the segments that begin a sequence, and then the tails, each from its prefix's last state."""
    rule, lengths = rule_on_gpu if given[0].is_cuda else rule_by_segment, np.diff(row.host.query_bounds)
    if not (is_tail := row.host.prefixes >= 0).any():
        return rule(given, lengths, None, row)[0]
    order = np.argsort(np.repeat(is_tail, lengths), kind="stable")
    there, counts = row.send(order), [int(lengths[~is_tail].sum()), int(lengths[is_tail].sum())]
    first, tails = zip(*(each.index_select(0, there).split(counts) for each in given), strict=True)
    output, states = rule(list(first), lengths[~is_tail], None, row)
    starts = states.index_select(0, row.send((~is_tail).cumsum()[is_tail] - 1))
    output = torch.cat([output, rule(list(tails), lengths[is_tail], starts, row)[0]])
    return output.index_select(0, row.send(np.argsort(order)))


def rule_on_gpu(given: list[Tensor], lengths: Ints, states: Tensor | None, row: Recurrence) -> tuple[Tensor, Tensor]:
    """The arguments and results of `delta_rule`, for one row of packed sequences."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # noqa: PLC0415  # optional

    bounds = np.pad(lengths.cumsum(), (1, 0))
    output, last = chunk_gated_delta_rule(
        *(each[None] for each in given),
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=row.send(bounds),
        cu_seqlens_cpu=torch.from_numpy(bounds),
    )
    return output[0], last


def rule_by_segment(given: list[Tensor], lengths: Ints, states: Tensor | None, _: Recurrence) -> tuple[Tensor, Tensor]:
    segments = zip(*(each[None].split(lengths.tolist(), 1) for each in given), strict=True)
    starts = [None] * len(lengths) if states is None else states.split(1)
    results = [delta_rule(q, k, v, g, b, start) for (q, k, v, g, b), start in zip(segments, starts, strict=True)]
    return torch.cat([output[0] for output, _ in results]), torch.cat([state for _, state in results])


class _GatedNorm(torch.nn.Module):
    """All heads have one weight, so each rank finds a part of its gradient."""

    def __init__(self, config: Any, size: int) -> None:
        super().__init__()
        self._eps, self.weight = (
            config.layernorm_epsilon,
            torch.nn.Parameter(torch.ones(size, dtype=config.params_dtype)),
        )
        self.weight.sum_gradients_across_tp_domain = True  # type: ignore[attr-defined]

    def forward(self, heads: Tensor, gate: Tensor) -> Tensor:
        return _gated_norm(heads, gate, self.weight, self._eps)


@fused
def _gated_norm(heads: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    normalized = functional.rms_norm(heads.float(), weight.shape, weight.float(), eps)
    return (normalized.flatten(1) * functional.silu(gate.float())).to(heads.dtype)
