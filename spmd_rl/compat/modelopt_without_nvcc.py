"""On a GPU, ModelOpt compiles CUDA extensions for FP8 and INT4 at their first use, on every rank.

That takes minutes, and needs nvcc. It has torch code for when they are absent, which is also what a CPU runs.
"""

from spmd_rl.compat import in_order


def apply() -> None:
    in_order.before_megatron()
    from modelopt.torch.quantization import tensor_quant

    tensor_quant.get_cuda_ext = tensor_quant.get_cuda_ext_fp8 = lambda *_, **__: None
