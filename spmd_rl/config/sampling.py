"""The options of the programs that sample."""

import contextlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from spmd_rl.config.limits import RANKS, STEP_ROWS, TIMEOUT_SECONDS
from spmd_rl.config.training import DataConfig, RunConfig, TrainerMemoryConfig, ValConfig
from spmd_rl.config.values import bounded


@dataclass(frozen=True)
class PromptDataConfig(DataConfig):
    """Where the prompts come from."""

    max_prompt_tokens: int | None = bounded(None, ge=1)
    """Longer prompts are dropped and counted. Unset: the model's context less the new tokens."""


@dataclass(frozen=True)
class RewardConfig:
    """How completions are scored."""

    fn: tuple[str, ...] = ()
    """`math`, `last_number`, `code`, FILE.py:FUNCTION or MODULE:FUNCTION. Unset: `math`, if nothing else scores."""
    weights: tuple[float, ...] = ()
    """One weight for each function. Unset: 1 each."""
    kwargs: tuple[str, ...] = ()
    """Further keywords for the functions that take them, each as NAME=VALUE. A value is JSON, or else text."""
    timeout: float = bounded(60.0, gt=0, le=TIMEOUT_SECONDS)
    """Seconds for one call. A call that takes longer is killed and counted; its samples get no reward."""
    workers: int | None = bounded(None, ge=1, le=1024)
    """Scoring processes for each engine of the generator. Unset: as many as it has cores, up to 4."""
    concurrency: int = bounded(256, ge=1, le=4096)
    """Most calls of an async function that each engine has under way."""
    retries: int = bounded(0, ge=0, le=10)
    """Further tries of a call that has failed, after 1 s, 2 s, 4 s and so on."""
    on_error: Literal["stop", "missing"] = "stop"
    """A call that still fails stops the run, or leaves its samples without a reward."""
    code_seconds: float = bounded(5.0, gt=0, le=3600)
    """The time that `code` gives a completion for each test."""
    code_mib: int = bounded(1024, ge=64, le=2**24)
    """The memory that it gives it, in MiB of address space."""
    model: str | None = None
    """Hub name or folder of a sequence-classification model with one label, whose score is added to the reward."""
    model_weight: float = 1.0
    """The weight of that score."""
    tokenizer: str | None = None
    """Hub name or folder of that model's tokenizer, if it has none of its own."""

    @property
    def functions(self) -> tuple[str, ...]:
        """A bare file means its `compute_score`, as in verl."""
        return tuple(f"{spec}:compute_score" if spec.endswith(".py") else spec for spec in self.fn)

    @property
    def keywords(self) -> dict[str, Any]:
        found = {name: value for name, _, value in (each.partition("=") for each in self.kwargs)}
        for name, value in found.items():
            with contextlib.suppress(ValueError, RecursionError):
                found[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        return found


@dataclass(frozen=True)
class EnvConfig:
    """Episodes of several turns. Name a class, tools, a Gym server or an agent; or else one is a completion."""

    name: str | None = None
    """An environment class, as FILE.py:CLASS or MODULE:CLASS."""
    tools: tuple[str, ...] = ()
    """Functions that the model may call, each as FILE.py:FUNCTION or MODULE:FUNCTION."""
    gym: str | None = None
    """The URL of a running NeMo Gym resources server."""
    max_turns: int = bounded(8, ge=1)
    """Most turns of the model in an episode. --rollout.max-new-tokens limits all its tokens after the prompt."""
    timeout: float = bounded(60.0, gt=0, le=TIMEOUT_SECONDS)
    """Seconds for the environment to answer one turn. After that it is killed, and the episode ends."""
    retries: int = bounded(3, ge=0, le=10)
    """Further tries of a request that does not reach the Gym server, or finds it busy."""
    concurrency: int = bounded(256, ge=1, le=STEP_ROWS)
    """Most episodes under way on each engine. Each has a process of its own."""
    agent: str | None = None
    """A function of a row, an OpenAI-compatible address and its key, as FILE.py:FUNCTION or MODULE:FUNCTION."""
    max_tokens: int | None = bounded(None, ge=2)
    """Most tokens in all conversations of an agent's episode. Unset: twice its context, and at least 16,384."""

    def episode_tokens(self, context: int) -> int:
        return self.max_tokens or max(2 * context, 16384)

    @property
    def has_rewards(self) -> bool:
        return bool(self.name or self.gym or self.agent)

    @property
    def flags(self) -> list[str]:
        """Those of the kinds that are set."""
        return [f"--env.{kind}" for kind in ("name", "tools", "gym", "agent") if getattr(self, kind)]


@dataclass(frozen=True)
class SamplerConfig:
    """How completions are sampled."""

    max_new_tokens: int = bounded(512, ge=1)
    """Longest completion, in tokens."""
    top_p: float = bounded(1.0, gt=0, le=1)
    """Keep the likeliest tokens that add up to this probability. 1 keeps all."""
    top_k: int = bounded(0, ge=0)
    """Keep this many of the likeliest tokens. 0 keeps all."""
    cuda_graphs: bool = True
    """Decode with CUDA graphs on a GPU. Without them a run starts sooner and generates more slowly."""
    stop: tuple[str, ...] = field(default=(), kw_only=True)
    """Texts that end a completion or a turn. It keeps the token that completes one."""
    kv_dtype: Literal["auto", "fp8"] = field(default="auto", kw_only=True)
    """The KV cache's type. auto is the model's. fp8 halves the cache and its reading, and raises the mismatch."""


@dataclass(frozen=True)
class RolloutConfig(SamplerConfig):
    """How completions are sampled. The trainer scores the same distribution. Counts are global."""

    prompts_per_step: int = bounded(32, ge=1)
    """Prompts in one step."""
    samples_per_prompt: int = bounded(8, ge=1)
    """Completions for each prompt: the group within which rewards are compared."""
    temperature: float = bounded(1.0, ge=0.01)
    """Divides the logits."""
    ignore_eos: bool = False
    """Never stop before the longest completion; for benchmarks."""
    tp: int | None = bounded(None, ge=1, le=RANKS)
    """Tensor-parallel size of the generator. Unset: the trainer's, which sharing the weights needs."""
    weights: Literal["auto", "shared", "streamed"] = "auto"
    """The generator reads the trainer's tensors, or is sent a copy. auto shares wherever the layouts agree."""
    max_lag: int = bounded(0, ge=0)
    """Steps that a sample may be trained later than the one that started it. 0 is strictly on-policy."""

    @property
    def groups_ahead(self) -> int:
        """Under way beside a step's own, so that it can do without its slowest."""
        return self.prompts_per_step // 2 if self.max_lag else 0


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
class MismatchConfig:
    """Limits on mean exp|trainer logprob - generator logprob|, which is 1 when the two agree."""

    warn: float | None = bounded(None, ge=1)
    """Warn above this. Unset: 1.05, or 1.15 where inputs or the KV cache are quantized."""
    stop: float | None = bounded(2.0, ge=1)
    """Stop the run above this. None: never."""


def usual_mismatch(has_rounded_inputs: bool) -> float:
    """The most that rounding explains. The terminal and the report warn above it."""
    return 1.15 if has_rounded_inputs else 1.05


@dataclass(frozen=True)
class OnPolicyConfig(RunConfig):
    """Train a language model on its own samples."""

    data: PromptDataConfig = PromptDataConfig()
    memory: MemoryConfig = MemoryConfig()
    val: SampledValConfig = SampledValConfig()
    reward: RewardConfig = RewardConfig()
    env: EnvConfig = EnvConfig()
    rollout: RolloutConfig = RolloutConfig()
    mismatch: MismatchConfig = MismatchConfig()

    @property
    def fewest_ranks(self) -> int:
        return math.lcm(super().fewest_ranks, self.rollout.tp or 1)

    @property
    def rows_per_step(self) -> int:
        return self.rollout.prompts_per_step

    @property
    def reward_functions(self) -> tuple[str, ...]:
        return self.reward.functions or (() if self.env.has_rewards or self.reward.model else ("math",))

    @property
    def has_reference(self) -> bool:
        """Whether a frozen copy of the starting model stays beside the policy."""
        return False

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        functions, weights, env = self.reward_functions, self.reward.weights, self.env
        if (count := self.rollout.prompts_per_step * self.rollout.samples_per_prompt) > STEP_ROWS:
            flags = "--rollout.prompts-per-step and --rollout.samples-per-prompt"
            yield f"{flags} give a step {count:,} samples, and the limit is {STEP_ROWS:,}"
        if weights and len(weights) != len(functions):
            yield f"--reward.weights has {len(weights)} values for the {len(functions)} functions of --reward.fn"
        yield from (f"--reward.kwargs takes NAME=VALUE, not {each}" for each in self.reward.kwargs if "=" not in each)
        if not all(self.rollout.stop):
            yield "--rollout.stop has an empty text"
        if len(env.flags) > 1:
            yield f"{' and '.join(env.flags)} exclude each other; a class names its tools in its own `tools`"
        if env.flags and self.rollout.ignore_eos:
            yield f"{env.flags[0]} needs turns that end, which --rollout.ignore-eos prevents"
        if self.rollout.max_lag and env.flags:
            yield f"--rollout.max-lag cannot go with {env.flags[0]}: a checkpoint could not hold an episode's process"
        if self.rollout.max_lag and self.rollout.prompts_per_step == 1:
            yield "--rollout.max-lag needs a --rollout.prompts-per-step above 1, for a step to choose among them"
        if env.gym and not env.gym.startswith(("http://", "https://")):
            yield f"--env.gym must be a URL such as http://127.0.0.1:8000, not {env.gym}"
