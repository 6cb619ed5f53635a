"""vLLM keeps GLM's and Nemotron-H's routers in fp32, which cannot be the trainer's bf16 tensors.

On a GPU that gains nothing, since cuBLAS gives a bf16 product in fp32. It also spares kernels that compile at start-up.
"""

import functools
from typing import Any


@functools.cache
def apply() -> None:
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

    build = GateLinear.__init__

    @functools.wraps(build)
    def in_the_models_type(router: Any, *args: Any, **kwargs: Any) -> None:
        build(router, *args, **kwargs | {"params_dtype": None, "force_fp32_compute": False})
        router.allow_ll_bf16_gemm = False

    GateLinear.__init__ = in_the_models_type
