"""The options by which the generator samples."""

from dataclasses import dataclass
from typing import Literal

from spmd_rl.config.limits import RANKS
from spmd_rl.config.section import Section
from spmd_rl.config.values import bounded


@dataclass(frozen=True)
class SamplerConfig(Section):
    """How completions are sampled."""

    section_name = "rollout"

    max_new_tokens: int = bounded(512, ge=1)
    """Longest completion, in tokens."""
    top_p: float = bounded(1.0, gt=0, le=1)
    """Keep the likeliest tokens that add up to this probability. 1 keeps all."""
    top_k: int = bounded(0, ge=0)
    """Keep this many of the likeliest tokens. 0 keeps all."""
    cuda_graphs: bool = True
    """Decode with CUDA graphs on a GPU. Without them a run starts sooner and generates more slowly."""
    stop: tuple[str, ...] = ()
    """Texts that end a completion or a turn. It keeps the token that completes one."""
    kv_dtype: Literal["auto", "model", "int8", "fp8"] = "auto"
    """The KV cache's type. On a GPU, auto is int8 if a trial shows that it adds little mismatch, else the model's."""


@dataclass(frozen=True)
class RolloutConfig(SamplerConfig):
    """How completions are sampled. The trainer's logprobs are of the same distribution. Counts are global."""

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
    weight_dtype: Literal["model", "int8"] = "model"
    """int8 gives the decode steps of few sequences a copy of the weights to read. Validation never uses it."""
    max_lag: int = bounded(0, ge=0)
    """Steps that a sample may be trained later than the one that started it. 0 is strictly on-policy."""

    @property
    def groups_ahead(self) -> int:
        """Under lag, the groups that are sampled beside a step's own, so that it need not wait for its slowest."""
        if not self.max_lag:
            return 0
        return self.prompts_per_step // 2
