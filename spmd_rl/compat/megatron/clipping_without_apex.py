"""Without Apex, Megatron-Core waits for the norm of each gradient in turn, and clips each by way of a copy.

torch has kernels that do both for many tensors at once.
"""

import torch
from torch import Tensor


def _norm(_chunk_size: int, _flag: Tensor, lists: list[list[Tensor]], _by_tensor: bool) -> tuple[Tensor, None]:
    (grads,) = lists
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads))).reshape(1), None


def _scale(_chunk_size: int, _flag: Tensor, lists: list[list[Tensor]], factor: float) -> None:
    grads, _same_grads = lists
    if grads:
        torch._foreach_mul_(grads, factor)


def apply() -> None:
    from megatron.core.optimizer import clip_grads
    from megatron.core.utils import local_multi_tensor_l2_norm

    if clip_grads.l2_norm_impl is local_multi_tensor_l2_norm:
        clip_grads.l2_norm_impl = _norm
        clip_grads.multi_tensor_scale_impl = _scale
