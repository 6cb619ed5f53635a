"""One kernel for a norm whose weight has an offset. Uncompiled, vLLM takes a dozen, each with a pass over fp32."""

import functools

import torch
from torch import Tensor
from vllm.model_executor.layers.layernorm import GemmaRMSNorm

from spmd_rl.errors import RunError
from spmd_rl.kernels.offset_norm import offset_norm

_OFFSET = 1  # in vLLM's class


def install(vllm_model: torch.nn.Module) -> None:
    """This must come before CUDA graphs are captured."""
    norms = [module for module in vllm_model.modules() if isinstance(module, GemmaRMSNorm)]
    if not norms:
        raise RunError("cannot install the generator's fused norms: in vLLM, no norm's weight has an offset")
    for norm in norms:
        norm.forward = functools.partial(_forward, norm)


def _forward(norm: GemmaRMSNorm, values: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
    normalized, total = offset_norm(values, residual, norm.weight, _OFFSET, norm.variance_epsilon)
    if residual is None:
        return normalized
    return normalized, total
