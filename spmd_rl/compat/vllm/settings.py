"""vLLM takes these settings only from the environment, some of them as early as its import."""

import os


def apply() -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the engine must live in this process to share its tensors
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # it compiles at start-up, and gives no logprobs
    os.environ.setdefault("VLLM_ALLREDUCE_USE_FLASHINFER", "0")  # this too compiles, and so needs nvcc
    os.environ.setdefault("HUMMING_DISABLE_PARALLEL_BUILD", "1")  # or an import starts a build that outlives the run
    os.environ.setdefault("TRITON_CACHE_AUTOTUNING", "1")  # vLLM's default, too late for kernels imported before it
