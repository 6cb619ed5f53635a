"""The options of an evaluation."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Self

from spmd_rl.config.distill import DistillConfig
from spmd_rl.config.env import EnvConfig
from spmd_rl.config.grpo import GRPOConfig
from spmd_rl.config.limits import RANKS
from spmd_rl.config.models import POLICY, ModelSpec
from spmd_rl.config.options import Options
from spmd_rl.config.ppo import PPOConfig
from spmd_rl.config.recipe import apply_recipe
from spmd_rl.config.reward import RewardConfig
from spmd_rl.config.rollout import RolloutConfig, SamplerConfig
from spmd_rl.config.sampling import MemoryConfig, OnPolicyConfig, PromptDataConfig, SampledValConfig
from spmd_rl.config.section import Section
from spmd_rl.config.supervised import DPOConfig, SFTConfig
from spmd_rl.config.training import ModelConfig, ParallelConfig, PlanConfig
from spmd_rl.config.values import bounded


@dataclass(frozen=True)
class EvalSamplerConfig(SamplerConfig):
    """How completions are sampled."""

    samples_per_prompt: int = bounded(1, ge=1, le=2**16)
    """Completions for each row."""
    temperature: float | None = bounded(None, ge=0)
    """0 is greedy. Unset: greedy for one sample, and 1 for several."""


@dataclass(frozen=True)
class EngineParallelConfig(Section):
    """The layout of the ranks. Each engine takes a share of the rows."""

    section_name = "parallel"

    tp: int = bounded(1, ge=1, le=RANKS)
    """Tensor-parallel size."""


@dataclass(frozen=True)
class EngineMemoryConfig(Section):
    """Overrides of the memory plan."""

    section_name = "memory"

    kv_cache_gib: float | None = bounded(None, gt=0)
    """Size of each rank's KV cache, in GiB. Unset: planned from free memory."""


@dataclass(frozen=True)
class ValidationOnlyConfig(OnPolicyConfig):
    """A run that consists of one validation. Its policy has no optimizer, so no trainer is loaded."""

    def declare_models(self) -> list[ModelSpec]:
        others = [spec for spec in super().declare_models() if spec.role != POLICY]
        return [ModelSpec(POLICY), *others]


@dataclass(frozen=True)
class EvalConfig(Options):
    """Measure accuracy and pass@k on --data.val, or else on --data.train. It also reads a training run's recipe."""

    seed: int = bounded(0, ge=0, lt=2**31)
    """Decides the samples."""
    output_dir: str | None = None
    """The folder for the results, which must hold none yet. Unset: a new one in runs/eval."""
    dry_run: bool = False
    """Read the options, the tokenizer and all data, print the plan, and load no model."""
    k: tuple[int, ...] = bounded(())
    """Report pass@k for these. Unset: the powers of 2 below the samples of a row, and that number."""
    threshold: float = bounded(1.0)
    """A sample is correct if the reward that --correct-by names is at least this."""
    correct_by: str | None = None
    """A reward function by its name in the metrics, `env`, `model`, or `total` (weighted sum). Unset: the first
    function that applies."""
    quantized: bool = True
    """Evaluate the model of a quantized run as it was trained, and not its unrounded weights."""
    model: ModelConfig = ModelConfig()
    data: PromptDataConfig = PromptDataConfig()
    reward: RewardConfig = RewardConfig()
    env: EnvConfig = EnvConfig()
    rollout: EvalSamplerConfig = EvalSamplerConfig()
    parallel: EngineParallelConfig = EngineParallelConfig()
    memory: EngineMemoryConfig = EngineMemoryConfig()
    plan: PlanConfig = PlanConfig()

    @classmethod
    def read_recipe(cls, name_or_file: str) -> Self:
        return apply_recipe(cls(), name_or_file, (GRPOConfig, PPOConfig, DistillConfig, SFTConfig, DPOConfig))

    @property
    def fewest_ranks(self) -> int:
        return self.parallel.tp

    def as_validation(self) -> ValidationOnlyConfig:
        """Return the options of a run whose validation is this evaluation."""
        samples = self.rollout.samples_per_prompt
        rollout = asdict(self.rollout)
        temperature = rollout.pop("temperature")
        if temperature is None:
            temperature = 1.0 if samples > 1 else 0.0
        return ValidationOnlyConfig(
            seed=self.seed,
            dry_run=self.dry_run,
            model=self.model,
            data=replace(self.data, train=self.data.train or self.data.val, weights=()),
            reward=self.reward,
            env=self.env,
            rollout=RolloutConfig(**rollout, weights="streamed"),
            val=SampledValConfig(every=1, samples_per_prompt=samples, temperature=temperature),
            parallel=ParallelConfig(tp=self.parallel.tp),
            memory=MemoryConfig(kv_cache_gib=self.memory.kv_cache_gib),
            plan=self.plan,
        )

    def problems(self) -> Iterator[str]:
        samples = self.rollout.samples_per_prompt
        for_rehearsal = self.plan.flags_set("stage", "steps")
        if for_rehearsal:
            yield f"{for_rehearsal[0]} is for a rehearsal, which an evaluation does not have"
        elif not (self.data.val or self.data.train):
            yield "--data.val is not set: name a file, a Hub dataset or a built-in task"
        else:
            yield from self.as_validation().problems()
        if any(not 1 <= k <= samples for k in self.k):
            yield f"--k must lie between 1 and --rollout.samples-per-prompt, which is {samples}"
        if self.rollout.temperature == 0 and samples > 1:
            yield f"--rollout.temperature 0 would give {samples} equal samples (--rollout.samples-per-prompt)"
        if self.model.random_init:
            yield "--model.random-init leaves nothing to evaluate"
