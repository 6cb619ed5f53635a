"""Megatron-Core adds a weight's gradient straight into its fp32 buffer only with a CUDA extension from Apex.

Without one it rounds each micro-batch's gradient to bf16 and adds that in a second pass. torch has the same kernel.
"""

from types import SimpleNamespace

from torch import Tensor

from spmd_rl.kernels.plain import add_product


def _accumulate(inputs: Tensor, d_outputs: Tensor, total: Tensor) -> None:
    add_product(total, d_outputs.flatten(0, -2).T, inputs.flatten(0, -2))


def apply() -> None:
    from megatron.core.tensor_parallel import layers

    if not layers._grad_accum_fusion_available:
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_accumulate)
        layers._grad_accum_fusion_available = True
