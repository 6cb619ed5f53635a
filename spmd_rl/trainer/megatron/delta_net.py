"""A gated delta net over a packed micro-batch. Megatron's own needs Transformer Engine."""

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor
from torch.nn import functional

from spmd_rl.kernels.plain import AutogradContext, fused
from spmd_rl.model.delta_net import DeltaNet, decay_and_strength, delta_rule
from spmd_rl.trainer.megatron.mixer import Mixer, convolve, draw_time_steps
from spmd_rl.trainer.megatron.packed_params import Recurrence, Row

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
        sizes = self._sizes
        rows = self._local_rows  # of the queries, keys and values
        projected, _ = self.in_proj(hidden_states)
        mixed, gate = projected.squeeze(1).split([sum(rows), rows[-1]], 1)
        query, key, value = convolve(mixed.contiguous(), recurrence.previous, self.conv1d_weight, None).split(rows, 1)
        rates, _ = self.rate_proj(hidden_states)
        b, a = rates.squeeze(1).chunk(2, 1)
        inputs = [
            query.unflatten(1, (-1, sizes.key_dim)),
            key.unflatten(1, (-1, sizes.key_dim)),
            value.unflatten(1, (-1, sizes.head_dim)),
            *decay_and_strength(b, a, self.A_log, self.dt_bias),
        ]
        return self.norm(_apply_rule(inputs, recurrence), gate.contiguous())


def _apply_rule(inputs: RuleInputs, recurrence: Recurrence) -> Tensor:
    """Compute first the segments that begin a sequence, and then the tails, each from its prefix's last state."""
    rule = rule_on_gpu if inputs[0].is_cuda else rule_by_segment
    beginnings, tails, order, places, prefixes = recurrence.tails_last
    if not tails.tokens:
        output, _ = rule(inputs, beginnings, None)
        return output

    halves = [_Reorder.apply(tensor, order, places).split([beginnings.tokens, tails.tokens]) for tensor in inputs]
    first_output, states = rule([first for first, _ in halves], beginnings, None)
    tail_output, _ = rule([second for _, second in halves], tails, states.index_select(0, prefixes))
    return _Reorder.apply(torch.cat([first_output, tail_output]), places, order)


class _Reorder(torch.autograd.Function):
    """Permutes the tokens. The gradient of `index_select` would add each value to a zero, atomically."""

    @staticmethod
    def forward(ctx: AutogradContext, values: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return values.index_select(0, order)

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.inverse), None, None


def rule_on_gpu(inputs: RuleInputs, row: Row, states: Tensor | None) -> tuple[Tensor, Tensor]:
    """Compute `delta_rule` for one row of packed segments, in fla's kernels."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # noqa: PLC0415  # optional

    output, last_states = chunk_gated_delta_rule(
        *(tensor[None] for tensor in inputs),
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=row.bounds,
        cu_seqlens_cpu=row.bounds_on_host,
    )
    return output[0], last_states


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
        self._eps = config.layernorm_epsilon
        self.weight = torch.nn.Parameter(torch.ones(size, dtype=config.params_dtype))
        self.weight.sum_gradients_across_tp_domain = True  # type: ignore[attr-defined]

    def forward(self, heads: Tensor, gate: Tensor) -> Tensor:
        return _gated_norm(heads, gate, self.weight, self._eps)


@fused
def _gated_norm(heads: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    normalized = functional.rms_norm(heads.float(), weight.shape, weight.float(), eps)
    return (normalized.flatten(1) * functional.silu(gate.float())).to(heads.dtype)
