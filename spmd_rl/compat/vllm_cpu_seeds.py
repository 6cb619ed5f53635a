"""On a CPU, vLLM fails on a seeded request whose prompt is prefilled in more than one step.

It samples for such a request too, throws the token away, and rewinds the request's generator by a method that only
CUDA's has. We lend the request a spare generator for that step, so that its own does not move.
"""

import functools
from typing import Any

import torch

from spmd_rl.compat.versions import require


class _Spare(torch.Generator):
    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> "_Spare":
        return self


@functools.cache
def apply() -> None:
    if torch.cuda.is_available():
        return
    require("vllm")
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    sample_tokens = CPUModelRunner.sample_tokens

    def sample_with_spares(runner: Any, *args: Any) -> Any:
        generators = runner.input_batch.generators
        own = {row: generator for row, generator in generators.items() if runner.discard_request_mask.np[row]}
        generators.update(dict.fromkeys(own, _Spare()))
        try:
            return sample_tokens(runner, *args)
        finally:
            generators.update(own)

    CPUModelRunner.sample_tokens = sample_with_spares
