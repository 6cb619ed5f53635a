"""Our own attention, as one of vLLM's backends. It writes and reads the cache in every pass, whatever the cache's type.

Sequences with one new token go to `paged_attention`, which reads a group's prompt once, and the others to
`prompt_attention`. Both find their work on the device, so any pass can be a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import Attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.kv_cache_layout import KVCacheLayout

from spmd_rl.errors import RunError
from spmd_rl.kernels.cache import Cache, arrange_cache
from spmd_rl.kernels.heads import CacheSlots, cache_heads
from spmd_rl.kernels.paged_attention import Spans, find_spans, paged_attention
from spmd_rl.kernels.prompt_attention import PromptTiles, find_prompt_tiles, prompt_attention
from spmd_rl.model.architecture import KV_BLOCK_TOKENS
from spmd_rl.plan.layout import INT8_SCALE_BYTES

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import AttentionSpec


@dataclass(frozen=True)
class _Work:
    """How the kernels share out a pass. The first layer with a certain window finds that, and the others use it too."""

    finder: PagedAttention
    spans: Spans
    tiles: PromptTiles | None  # if the pass has a prompt


@dataclass
class Pass:
    """One pass through the model, for the layers that share a table of blocks."""

    starts: Tensor  # [sequences + 1] of each sequence's new tokens
    lengths: Tensor  # [sequences] with the new tokens
    table: Tensor  # [sequences, blocks]
    slots: Tensor  # [tokens]
    has_prompts: bool
    most_sequences: int  # of any pass
    horizons: Tensor | None = None  # [tokens] the last position that each sees, if that is not its own
    has_horizons: Callable[[int | None], bool] = lambda _window: False  # whether a layer with that window heeds them
    work: dict[int | None, _Work] = field(default_factory=dict)  # by window


class PagedAttention(AttentionImpl[Pass]):
    """One layer's attention. The constructor's arguments, and those of `forward`, are vLLM's."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        *_: object,
        sinks: Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None or logits_soft_cap:
            raise RunError("the generator's attention has neither ALiBi nor a soft cap")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.window = sliding_window
        self.sinks = sinks
        self._memory: Tensor | None = None

    def forward(
        self,
        layer: Attention,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        memory: Tensor,
        step: Pass | None,
        output: Tensor,
        **_: object,
    ) -> Tensor:
        if step is None:  # vLLM measures the memory, before there is a cache
            return output.zero_()
        into = self.slots_in(memory, step)
        if key is not None and value is not None:  # or the layer reads the cache of an earlier one
            query = cache_heads(query, key, value, into)
        return self.attend(query, into.cache, step, output)

    def slots_in(self, memory: Tensor, step: Pass) -> CacheSlots:
        """Say where this pass's keys and values go, in the `memory` that vLLM has for the layer."""
        if memory is not self._memory:
            self._memory = memory
            self._cache = arrange_cache(memory, self.head_size)
        return CacheSlots(self._cache, step.slots)

    def attend(self, query: Tensor, cache: Cache, step: Pass, output: Tensor) -> Tensor:
        """Fill the `output`, once the pass's keys and values are in the cache. It is [tokens, heads, size]."""
        is_first = self.window not in step.work or step.work[self.window].finder is self  # vLLM may run a pass twice
        if is_first:
            step.work[self.window] = self._find_work(cache, step)
        work = step.work[self.window]
        if work.tiles is not None:
            output.zero_()  # for the tokens that pad a graph
        paged_attention(query, cache, step.table, work.spans, self.scale, self.sinks, output, are_new=is_first)
        if work.tiles is not None:
            options = self.scale, self.window, self.sinks
            horizons = step.horizons if step.has_horizons(self.window) else None
            prompt_attention(query, cache, step.table, work.tiles, *options, output, horizons)
        return output

    def _find_work(self, cache: Cache, step: Pass) -> _Work:
        queries = self.num_heads // self.num_kv_heads
        tiles = None
        lengths = step.lengths
        if step.has_prompts:
            tiles = find_prompt_tiles(step.starts, lengths, cache, queries, step.most_sequences)
            lengths = tiles.decoded_lengths
        return _Work(self, find_spans(step.table, lengths, cache, queries, step.most_sequences, self.window), tiles)


class _PassBuilder(AttentionMetadataBuilder[Pass]):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, spec: AttentionSpec, layer_names: list[str], config: VllmConfig, device: torch.device) -> None:
        super().__init__(spec, layer_names, config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: object) -> Pass:
        batch = common_attn_metadata
        return Pass(
            starts=batch.query_start_loc,
            lengths=batch.seq_lens[: len(batch.block_table_tensor)],
            table=batch.block_table_tensor,
            slots=batch.slot_mapping,
            has_prompts=batch.max_query_len > 1,
            most_sequences=self.vllm_config.scheduler_config.max_num_seqs,
        )

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Pass:
        """vLLM's made-up prompt may be longer than a row of the table. So a capture has no sequence at all."""
        step = self.build(0, common_attn_metadata)
        if step.has_prompts:
            step.starts.zero_()
            step.lengths.zero_()
        return step


@register_backend(AttentionBackendEnum.CUSTOM)
class Backend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "fp8"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PagedAttention]:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type[_PassBuilder]:
        return _PassBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: AttentionSpec | None = None) -> list[MultipleOf]:
        return [MultipleOf(KV_BLOCK_TOKENS)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return KVCacheLayout.LBNHC, KVCacheLayout.LBHNC  # in both, a layer's block is in one piece

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


class _Int8Backend(Backend):
    """vLLM takes this cache for one of the model's type, with narrower entries."""

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        return replace(spec, state_content_bytes=2 * spec.head_size + INT8_SCALE_BYTES)


def attention_layers(vllm_model: torch.nn.Module) -> list[Attention]:
    return [module for module in vllm_model.modules() if isinstance(module, Attention)]


def use_int8_cache(vllm_model: torch.nn.Module) -> None:
    """Call this before vLLM lays out its cache."""
    for layer in attention_layers(vllm_model):
        layer.attn_backend = _Int8Backend
