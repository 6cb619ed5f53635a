"""A gated delta net over a packed micro-batch. Megatron's own needs Transformer Engine."""

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor
from torch.nn import functional

from spmd_rl.kernels.convolution import Part, convolve
from spmd_rl.kernels.gated_norm import gated_norm
from spmd_rl.kernels.plain import reorder
from spmd_rl.model.delta_net import DeltaNet, decay_and_strength, delta_rule
from spmd_rl.trainer.megatron.mixer import Mixer, convolve_plainly, draw_time_steps
from spmd_rl.trainer.megatron.packed_params import RULE_CHUNK_TOKENS, Recurrence, Row, TailsLast

type RuleInputs = list[Tensor]  # the first five arguments of `delta_rule`, each [tokens, heads or groups, ...]


class DeltaNetMixer(Mixer):
    def __init__(
        self, config: TransformerConfig, sizes: DeltaNet, pg_collection: ProcessGroupCollection, **_: object
    ) -> None:
        super().__init__(config, pg_collection.tp)
        self._sizes = sizes
        self._local_rows = [count // pg_collection.tp.size() for count in sizes.conv_rows]
        channels = sum(sizes.conv_rows)
        self.in_proj = self.build_input_projection(channels + sizes.width)
        self.rate_proj = self.build_input_projection(2 * sizes.heads)
        self.conv1d_weight = self.split_parameter(torch.empty(channels, 1, sizes.kernel).uniform_(-0.5, 0.5))
        self.dt_bias = self.split_parameter(draw_time_steps(sizes.heads))
        self.A_log = self.split_parameter(torch.empty(sizes.heads).uniform_(1, 16).log())
        self.norm = _GatedNorm(config, sizes.head_dim)
        self.out_proj = self.build_output_projection(sizes.width)

    def mix(self, hidden_states: Tensor, recurrence: Recurrence) -> Tensor:
        """The rule takes the tokens with the tails last. The kernels on both sides of it reorder them on the way."""
        sizes = self._sizes
        rows = self._local_rows  # of the queries, keys and values
        tails_last = recurrence.tails_last
        order = tails_last.order
        places = tails_last.places
        projected, _ = self.in_proj(hidden_states)
        mixed, gate = projected.squeeze(1).split([sum(rows), rows[-1]], 1)
        if self.has_kernels(mixed):
            parts = [Part(rows[0], sizes.key_dim), Part(rows[1], sizes.key_dim), Part(rows[2])]
            query, key, value = convolve(mixed, self.conv1d_weight, None, recurrence.links, parts, places)
        else:
            convolved = convolve_plainly(mixed, recurrence.previous, self.conv1d_weight, None)
            query, key, value = reorder(convolved, order, places).split(rows, 1)

        rates, _ = self.rate_proj(hidden_states)
        b, a = reorder(rates.squeeze(1), order, places).chunk(2, 1)
        inputs = [
            query.unflatten(1, (-1, sizes.key_dim)),
            key.unflatten(1, (-1, sizes.key_dim)),
            value.unflatten(1, (-1, sizes.head_dim)),
            *decay_and_strength(b, a, self.A_log, self.dt_bias),
        ]
        heads = _apply_rule(inputs, tails_last)
        if self.has_kernels(heads):
            return gated_norm(heads, gate, self.norm.weight, self.norm.eps, places)
        return self.norm(reorder(heads, places, order), gate)


def _apply_rule(inputs: RuleInputs, tails_last: TailsLast) -> Tensor:
    """Compute first the segments that begin a sequence, and then the tails, each from its prefix's last state."""
    rule = rule_on_gpu if inputs[0].is_cuda else rule_by_segment
    beginnings, tails, _, _, prefixes = tails_last
    if not tails.tokens:
        output, _ = rule(inputs, beginnings, None)
        return output

    halves = [tensor.split([beginnings.tokens, tails.tokens]) for tensor in inputs]
    first_output, states = rule([first for first, _ in halves], beginnings, None)
    tail_output, _ = rule([second for _, second in halves], tails, states.index_select(0, prefixes))
    return torch.cat([first_output, tail_output])


def rule_on_gpu(inputs: RuleInputs, row: Row, states: Tensor | None) -> tuple[Tensor, Tensor]:
    """Compute `delta_rule` for one row of packed segments, in fla's kernels, from unit queries and keys."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # noqa: PLC0415  # optional

    output, last_states = chunk_gated_delta_rule(
        *(tensor[None] for tensor in inputs),
        initial_state=states,
        output_final_state=True,
        cu_seqlens=row.bounds,
        cu_seqlens_cpu=row.bounds_on_host,
        chunk_indices=row.chunks,
        chunk_size=RULE_CHUNK_TOKENS,
    )
    return output.squeeze(0), last_states


def rule_by_segment(inputs: RuleInputs, row: Row, states: Tensor | None) -> tuple[Tensor, Tensor]:
    """Compute `delta_rule` for one row of packed segments, in plain torch."""
    segments = [tensor[None].split(row.lengths.tolist(), 1) for tensor in inputs]
    first_states = [None] * len(row.lengths) if states is None else states.split(1)
    outputs = []
    last_states = []
    for query, key, value, log_decay, strength, state in zip(*segments, first_states, strict=True):
        output, last_state = delta_rule(query, key, value, log_decay, strength, state)
        outputs.append(output[0])
        last_states.append(last_state)
    return torch.cat(outputs), torch.cat(last_states)


class _GatedNorm(torch.nn.Module):
    """All heads have one weight, so each rank finds a part of its gradient."""

    def __init__(self, config: TransformerConfig, size: int) -> None:
        super().__init__()
        self.eps = config.layernorm_epsilon
        self.weight = torch.nn.Parameter(torch.ones(size, dtype=config.params_dtype))
        self.weight.sum_gradients_across_tp_domain = True  # type: ignore[attr-defined]

    def forward(self, heads: Tensor, gate: Tensor) -> Tensor:
        normalized = functional.rms_norm(heads.float(), self.weight.shape, self.weight.float(), self.eps)
        return (normalized.flatten(1) * functional.silu(gate.float())).to(heads.dtype)
