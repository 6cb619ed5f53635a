"""What vLLM's latent attention needs of a GPU run, beside the cache."""

import torch

from spmd_rl.errors import UsageError
from spmd_rl.model.architecture import KV_BLOCK_TOKENS
from spmd_rl.model.latent_attention import LatentAttention
from spmd_rl.model.pretrained import Pretrained

# As in vLLM's kernels: the latent, a key's plain and rotated parts, and a value.
_SERVED_SIZES = ((512, 128, 64, 128), (512, 192, 64, 256))
_MOST_EXPANDED_TOKENS = 65536
_TOKENS_IN_A_SPLIT = 512
_MOST_SPLITS = 256
_FP32 = 4


def check_latent_attention(model: Pretrained, device: str) -> None:
    """Refuse to sample from a model for which the GPU has no kernel."""
    block = model.attention
    if device != "cuda" or not isinstance(block, LatentAttention):
        return
    if model.dtype == torch.float32:
        raise UsageError("--model.dtype fp32: on a GPU, the generator's latent attention needs bf16")
    sizes = (block.latent_rank, block.plain_dim, block.rope_dim, block.value_dim)
    if sizes not in _SERVED_SIZES:
        raise UsageError(
            f"{model.flag}: on a GPU, the generator's latent attention needs kv_lora_rank, qk_nope_head_dim, "
            f"qk_rope_head_dim and v_head_dim to be {' or '.join(map(str, _SERVED_SIZES))}, and not {sizes}"
        )


def count_workspace_bytes(model: Pretrained, tp: int, longest: int, concurrent: int) -> int:
    """Count what an engine's rank needs to expand a prompt's cached latents, and for a decode step's partial sums."""
    block = model.attention
    if not isinstance(block, LatentAttention):
        return 0
    tokens = min(max(8 * longest, 4 * concurrent * KV_BLOCK_TOKENS), _MOST_EXPANDED_TOKENS)
    token_values = block.cached_values + (block.key_value_rows + block.query_rows) // tp
    splits = 1 << (max(longest // _TOKENS_IN_A_SPLIT, 1) - 1).bit_length()
    partial_sums = concurrent * block.heads // tp * min(splits, _MOST_SPLITS) * (block.latent_rank + 1)
    return tokens * token_values * model.dtype.itemsize + partial_sums * _FP32
