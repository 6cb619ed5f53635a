"""vLLM's standard wheel has its CPU worker but not that worker's compiled kernels.

On a host with no GPU we choose the CPU platform and supply those kernels in torch. The scheduler, the paged
cache's bookkeeping, the model code and the sampler stay vLLM's.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from spmd_rl.kernels.plain import masked_attention

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def write_cache(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: object, **__: object
) -> None:
    """`key` and `value` are [tokens, heads, dim]; the caches are [blocks, heads, block size, dim]."""
    tokens = (slots >= 0).nonzero()[:, 0]  # an idle engine's dummy tokens have no slot, and may hold anything
    blocks = slots[tokens] // keys.shape[2]
    offsets = slots[tokens] % keys.shape[2]
    keys[blocks, :, offsets] = key[tokens]
    values[blocks, :, offsets] = value[tokens]


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    block_table: Tensor,
    sliding_window: int = -1,
    s_aux: Tensor | None = None,
    **_: object,
) -> None:
    """Write the causal attention of each request's newest tokens. Requests with equally many go in one call."""
    horizons = _horizons(sliding_window if sliding_window > 0 else None)
    counts = query_start_loc.diff()
    for count in counts.unique().tolist():
        requests = (counts == count).nonzero()[:, 0]
        lengths = seq_lens[requests, None]
        longest_in_blocks = math.ceil(int(lengths.max()) / key_cache.shape[2])
        blocks = block_table[requests, :longest_in_blocks]
        keys = key_cache[blocks].transpose(1, 2).flatten(2, 3)  # [requests, heads, tokens, dim]
        values = value_cache[blocks].transpose(1, 2).flatten(2, 3)
        key_positions = torch.arange(keys.shape[2])
        is_unwritten = (key_positions >= lengths)[:, None, :, None]  # a mixer's state may have lain there
        keys.masked_fill_(is_unwritten, 0)
        values.masked_fill_(is_unwritten, 0)

        query_positions = lengths - count + torch.arange(count)
        distances = query_positions[:, None, :, None] - key_positions
        rows = query_start_loc[requests, None] + torch.arange(count)
        visible = distances >= 0
        if horizons is not None:
            visible = horizons[rows][:, None, :, None] >= key_positions
        if sliding_window > 0:
            visible &= distances < sliding_window
        attended = masked_attention(query[rows].transpose(1, 2), keys, values, visible, scale, s_aux)
        output[rows] = attended.transpose(1, 2)


def _horizons(window: int | None) -> Tensor | None:
    """[tokens] The last position that each token sees, in a pass for which `generator/pictures.py` has said that."""
    from vllm.forward_context import get_forward_context, is_forward_context_available

    if not is_forward_context_available():
        return None
    step, *_ = get_forward_context().attn_metadata.values()
    if hasattr(step, "horizons") and step.has_horizons(window):
        return step.horizons
    return None


def set_variables() -> None:
    """This must come before any import of Triton, whose own functions are interpreted or not from then on."""
    os.environ["TRITON_INTERPRET"] = "1"  # for the runner's kernels that `vllm_runner` leaves
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # its few compiled functions would need a C++ compiler
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM reads this as GPUs yet to come, and keeps Triton


def apply() -> None:
    """This must come before any other import of vLLM, which settles on a platform at first use."""
    import vllm.platforms
    import vllm.utils.torch_utils
    from vllm.platforms.cpu import CpuPlatform

    _replace(CpuPlatform, import_kernels=classmethod(lambda _: None))
    _replace(CpuPlatform, check_and_update_config=_scheduling_as_on_a_gpu(CpuPlatform.check_and_update_config))
    _replace(vllm.platforms, _current_platform=CpuPlatform())
    _replace(vllm.utils.torch_utils, PIN_MEMORY=False)

    from vllm import _cpu_ops
    from vllm.model_executor.layers import utils as layers

    # The stock version packs a private copy of each weight, which would never see an update.
    _replace(layers, dispatch_cpu_unquantized_gemm=lambda layer, **_: _replace(layer, cpu_linear=functional.linear))

    from vllm.model_executor.custom_op import CustomOp
    from vllm.v1.attention.backends import cpu_attn

    _replace(CustomOp, dispatch_forward=lambda self, *_, **__: self.forward_native)
    _replace(torch.ops._C, silu_and_mul=None, gelu_tanh_and_mul=None)  # looked up by layers that never call them
    _replace(torch.ops._C, init_cpu_memory_env=lambda _: None)
    _replace(_cpu_ops, cpu_attn_get_scheduler_metadata=lambda **_: None)
    _replace(_cpu_ops, cpu_attn_reshape_and_cache=write_cache, cpu_attention_with_kv_cache=paged_attention)
    _replace(cpu_attn, _get_attn_isa=lambda *_, **__: "vec")
    _replace(cpu_attn.CPUAttentionBackend, get_supported_head_sizes=classmethod(lambda _: []))  # any
    _replace(cpu_attn.CPUAttentionBackend, get_supported_kernel_block_sizes=lambda *_: [cpu_attn.MultipleOf(16)])


def _scheduling_as_on_a_gpu(adjust: Callable[[VllmConfig], None]) -> Callable[[VllmConfig], None]:
    """The CPU platform turns asynchronous scheduling off. Preemption and stopping would then differ from a GPU's."""

    def adjust_all_else(config: VllmConfig) -> None:
        adjust(config)
        config.scheduler_config.async_scheduling = True

    return staticmethod(adjust_all_else)


def _replace(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)
