"""Latent attention over a packed micro-batch. The latent is expanded into heads, which attend as any others do."""

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, gather_from_sequence_parallel_region
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor
from torch.nn import functional

from spmd_rl.kernels.packed_attention import AttentionOptions
from spmd_rl.kernels.plain import fused
from spmd_rl.model.latent_attention import LATENT_NORM_EPS, LatentAttention
from spmd_rl.plan.fast_paths import FastPath, FastPaths
from spmd_rl.trainer.megatron.attention import attend_by_segment, attend_in_kernel
from spmd_rl.trainer.megatron.context_parallel import to_all_heads, to_all_tokens
from spmd_rl.trainer.megatron.packed_params import PackedParams
from spmd_rl.trainer.megatron.whole_linear import WholeLinear


class PackedLatentAttention(torch.nn.Module):
    """Under TP it needs sequence parallelism, which every model with experts has."""

    def __init__(
        self,
        config: TransformerConfig,
        block: LatentAttention,
        fast_paths: FastPaths,
        pg_collection: ProcessGroupCollection,
        **_: object,
    ) -> None:
        super().__init__()
        self._block = block
        self._groups = pg_collection
        self._attend = attend_in_kernel if FastPath.TRAINER_ATTENTION in fast_paths else attend_by_segment
        hidden = config.hidden_size
        options = {"config": config, "bias": False, "skip_bias_add": True, "tp_group": pg_collection.tp}

        self.to_latents = WholeLinear(config, hidden, block.latent_rows)
        if block.query_rank:
            self.query_norm = _build_norm(config, block.query_rank)
        self.to_queries = ColumnParallelLinear(
            block.query_rank or hidden, block.query_rows, init_method=config.init_method, **options
        )
        self.latent_norm = _build_norm(config, block.latent_rank)
        self.to_keys_and_values = ColumnParallelLinear(
            block.latent_rank, block.key_value_rows, init_method=config.init_method, **options
        )
        self.linear_proj = RowParallelLinear(
            block.width, hidden, init_method=config.output_layer_init_method, input_is_parallel=True, **options
        )

    def forward(
        self, hidden_states: Tensor, *_: object, packed_seq_params: PackedParams, **__: object
    ) -> tuple[Tensor, Tensor | None]:
        """Collective over the TP and CP ranks. Return the output, and no bias."""
        query, key, value = self._compute_heads(hidden_states, packed_seq_params.rotations[None])
        options = AttentionOptions(None, self._block.scale, None)
        group = self._groups.cp
        if group.size() == 1:
            attended = self._attend(query, key, value, packed_seq_params, options)
        else:
            query, key, value = (to_all_tokens(heads, group) for heads in (query, key, value))
            attended = to_all_heads(self._attend(query, key, value, packed_seq_params, options), group)
        return self.linear_proj(attended[..., : self._block.value_dim].reshape(len(attended), 1, -1))

    def _compute_heads(self, hidden_states: Tensor, rotations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return this rank's queries, keys and values, each [tokens, heads, head_dim]."""
        block = self._block
        latents, _ = self.to_latents(hidden_states)
        query_latent, latent, shared_key = latents.split([block.query_rank, block.latent_rank, block.rope_dim], 2)
        queries, _ = self.to_queries(self.query_norm(query_latent) if block.query_rank else hidden_states)
        keys_and_values, _ = self.to_keys_and_values(self.latent_norm(latent))
        if self._groups.tp.size() > 1:
            shared_key = gather_from_sequence_parallel_region(shared_key.contiguous(), group=self._groups.tp)
        return _join_heads(
            queries.view(len(queries), -1, block.head_dim),
            keys_and_values.view(len(queries), -1, block.plain_dim + block.value_dim),
            shared_key,
            rotations,
        )


def _build_norm(config: TransformerConfig, size: int) -> torch.nn.RMSNorm:
    norm = torch.nn.RMSNorm(size, LATENT_NORM_EPS, dtype=config.params_dtype)
    norm.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]  # sums its gradient
    return norm


@fused
def _join_heads(
    queries: Tensor, keys_and_values: Tensor, shared_key: Tensor, rotations: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Rotate, give every head the shared key, and pad the values with zeros: attention takes heads of one size."""
    cos, sin = rotations[:, None].chunk(2, 2)

    def rotate(heads: Tensor) -> Tensor:  # neighbours are a pair
        first, second = heads.float().unflatten(2, (-1, 2)).unbind(3)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], 2).to(heads.dtype)

    _, head_count, head_dim = queries.shape
    plain_dim = head_dim - shared_key.shape[2]
    query = torch.cat([queries[..., :plain_dim], rotate(queries[..., plain_dim:])], 2)
    key = torch.cat([keys_and_values[..., :plain_dim], rotate(shared_key).expand(-1, head_count, -1)], 2)
    value = keys_and_values[..., plain_dim:]
    return query, key, functional.pad(value, (0, head_dim - value.shape[2])).contiguous()
