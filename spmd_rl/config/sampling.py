"""The options of the programs that sample."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

from spmd_rl.config.curriculum import CurriculumConfig
from spmd_rl.config.env import TASKS_SOURCE, EnvConfig
from spmd_rl.config.limits import STEP_ROWS
from spmd_rl.config.models import REFERENCE, REWARD, AlgorithmConfig, ModelSpec
from spmd_rl.config.reward import RewardConfig
from spmd_rl.config.rollout import RolloutConfig
from spmd_rl.config.secrets import from_environment
from spmd_rl.config.section import Section
from spmd_rl.config.training import DataConfig, TrainerMemoryConfig, ValConfig
from spmd_rl.config.values import bounded


@dataclass(frozen=True)
class PromptDataConfig(DataConfig):
    """Where the prompts come from."""

    max_prompt_tokens: int | None = bounded(None, ge=1)
    """Longer prompts are dropped and counted. Unset: the model's context less the new tokens."""


@dataclass(frozen=True)
class MemoryConfig(TrainerMemoryConfig):
    """Overrides of the memory plan. Whatever is unset is planned from free memory."""

    kv_cache_gib: float | None = bounded(None, gt=0)
    """Size of each rank's KV cache, in GiB."""
    sleep: bool | None = None
    """Free the KV cache while training (on a GPU)."""
    release_grads: bool | None = None
    """Free the gradient buffer while generating."""
    offload_reference: bool | None = None
    """Keep the reference model on the host between its passes."""


@dataclass(frozen=True)
class SampledValConfig(ValConfig):
    """Validation, which also runs before the first step and after the last."""

    samples_per_prompt: int = bounded(1, ge=1, le=2**16)
    """Completions for each validation row."""
    temperature: float | None = bounded(None, ge=0)
    """0 is greedy. Unset: the rollouts' temperature."""


@dataclass(frozen=True)
class MismatchConfig(Section):
    """Limits on mean exp|trainer logprob - generator logprob|, which is 1 when the two agree."""

    section_name = "mismatch"

    warn: float | None = bounded(None, ge=1)
    """Warn above this. Unset: 1.05, or 1.15 where inputs or the KV cache are quantized, or products are fp8."""
    stop: float | None = bounded(2.0, ge=1)
    """Stop the run above this. None: never."""


def usual_mismatch(kv_dtype: str | None, products: str | None, quantizes_inputs: bool) -> float:
    """Return the largest mismatch that rounding explains. The terminal and the report warn above it."""
    if kv_dtype == "fp8" or products == "fp8" or quantizes_inputs:
        return 1.15
    return 1.05


@dataclass(frozen=True)
class OnPolicyConfig(AlgorithmConfig):
    """Train a language model on its own samples."""

    data: PromptDataConfig = PromptDataConfig()
    memory: MemoryConfig = MemoryConfig()
    val: SampledValConfig = SampledValConfig()
    reward: RewardConfig = RewardConfig()
    env: EnvConfig = EnvConfig()
    rollout: RolloutConfig = RolloutConfig()
    mismatch: MismatchConfig = MismatchConfig()
    curriculum: CurriculumConfig = CurriculumConfig()

    def declare_models(self) -> list[ModelSpec]:
        models = super().declare_models()
        if self.reward.model:
            models.append(ModelSpec(REWARD, self.reward.model, tokenizer=self.reward.tokenizer))
        if self.has_reference:
            offload = self.memory.offload_reference
            models.append(ModelSpec(REFERENCE, offload=offload, offload_flag="--memory.offload-reference"))
        return models

    @property
    def has_reference(self) -> bool:
        """Whether a frozen copy of the starting model stays beside the policy."""
        return False

    @property
    def generator_options(self) -> RolloutConfig:
        return self.rollout

    @property
    def fewest_ranks(self) -> int:
        return math.lcm(super().fewest_ranks, self.rollout.tp or 1)

    @property
    def rows_per_step(self) -> int:
        return self.rollout.prompts_per_step

    @property
    def samples_per_step(self) -> int:
        return self.rollout.prompts_per_step * self.rollout.samples_per_prompt

    @property
    def reward_functions(self) -> tuple[str, ...]:
        """The functions of --reward.fn, or `math` if nothing else gives a reward."""
        if self.reward.functions or self.env.has_rewards or self.reward.model:
            return self.reward.functions
        return ("math",)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.samples_per_step > STEP_ROWS:
            flags = "--rollout.prompts-per-step and --rollout.samples-per-prompt"
            yield f"{flags} give a step {self.samples_per_step:,} samples, and the limit is {STEP_ROWS:,}"
        yield from _reward_problems(self.reward, self.reward_functions)
        yield from self.curriculum.problems(self.reward, self.reward_functions, self.env.has_rewards)
        yield from _sampling_problems(self.rollout, self.env)
        yield from self.env.problems()
        if self.env.library_name in ("reasoning-gym", "verifiers"):
            for source in (*self.data.sources(), *self.data.sources(validation=True)):
                if not TASKS_SOURCE.fullmatch(source):
                    yield f"--env.library {self.env.library_name} has its own rows: name `tasks`, and not {source}"


def _reward_problems(reward: RewardConfig, functions: tuple[str, ...]) -> Iterator[str]:
    if reward.weights and len(reward.weights) != len(functions):
        yield f"--reward.weights has {len(reward.weights)} values for the {len(functions)} functions of --reward.fn"
    for position, keyword in enumerate(reward.kwargs, 1):
        if "=" not in keyword:  # it is not quoted, since it may be a key that has lost its name
            yield f"--reward.kwargs takes NAME=VALUE, but its word number {position} has no `=`"


def _sampling_problems(rollout: RolloutConfig, env: EnvConfig) -> Iterator[str]:
    if not all(rollout.stop):
        yield "--rollout.stop has an empty text"
    if len(env.flags) > 1:
        yield f"{' and '.join(env.flags)} exclude each other; a class names its tools in its own `tools`"
    if env.flags and rollout.ignore_eos:
        yield f"{env.flags[0]} needs turns that end, which --rollout.ignore-eos prevents"
    if rollout.max_lag and rollout.prompts_per_step == 1:
        yield "--rollout.max-lag needs a --rollout.prompts-per-step above 1, for a step to choose among them"
    if env.gym and not _is_http_url(from_environment(env.gym, "--env.gym")):
        yield "--env.gym must be a URL such as http://127.0.0.1:8000; in a password, write / as %2F and # as %23"


def _is_http_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:  # the port is no number
        return False
