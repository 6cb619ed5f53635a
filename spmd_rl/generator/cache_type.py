"""Gives the engine the type of cache that --rollout.kv-dtype asks for, and says which that is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from spmd_rl.generator import attention, cache_trial
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.number_types import int8_cache_obstacle
from spmd_rl.system.distributed import Mesh
from spmd_rl.system.terminal import say

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_FEWEST_TRIAL_TOKENS = 32


@dataclass(frozen=True)
class CacheType:
    """The choice between int8 and the model's type. vLLM itself knows FP8."""

    wanted: str  # --rollout.kv-dtype
    model: Pretrained
    mesh: Mesh
    trial_tokens: Sequence[int]  # of the run's prompts
    load_weights: Callable[[GPUModelRunner], None]  # since streamed weights and adapters are zeros at first

    def settle(self, runner: GPUModelRunner) -> None:
        """Collective over all ranks. Call it when the runner has its model, and before it lays out the cache."""
        is_gpu = self.mesh.device.type == "cuda"
        if self.wanted == "int8" and not is_gpu:
            cache_trial.round_as_int8(runner.get_model())
        elif self.wanted == "int8" or (self.wanted == "auto" and is_gpu and self._int8_costs_little(runner)):
            attention.use_int8_cache(runner.get_model())

    def _int8_costs_little(self, runner: GPUModelRunner) -> bool:
        obstacle = int8_cache_obstacle(self.model, "cuda")
        if obstacle is None and len(self.trial_tokens) < _FEWEST_TRIAL_TOKENS:
            obstacle = "the rows have too little text for a trial"
        if obstacle is not None:
            say(f"cache     in the model's type and not int8, since {obstacle}")
            return False
        self.load_weights(runner)
        trial = self.mesh.gather_objects(cache_trial.try_int8(runner, self.trial_tokens))[0]  # so that all agree
        chosen = "int8" if trial.costs_little else "in the model's type"
        say(f"cache     {chosen}: {trial.describe()} (--rollout.kv-dtype)")
        return trial.costs_little
