"""Every option, as frozen dataclasses. A field's docstring is its `--help` text."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Literal

from spmd_rl.errors import UsageError

_COMPARISONS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


def _bounded(default: Any, **bounds: float) -> Any:
    """A numeric option. The keywords are those of `_COMPARISONS`."""
    return field(default=default, metadata=bounds)


@dataclass(frozen=True)
class ModelConfig:
    """The policy to train."""

    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """Hub name or folder of a Llama, Mistral, Qwen2, Qwen3 or Qwen3-MoE checkpoint."""
    tokenizer: str | None = None
    """Hub name or folder of the tokenizer, if it is not the model's own."""
    random_init: bool = False
    """Start from random weights; the model then needs only a config.json."""
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    """Type of weights and activations; auto is bf16 on a GPU and fp32 on a CPU. Gradients and Adam are fp32."""
    router_aux_coef: float = _bounded(0.0, at_least=0)
    """Weight of an MoE's load-balancing loss. It is taken over each micro-batch, so it depends on the packing."""


@dataclass(frozen=True)
class DataConfig:
    """Where the prompts come from."""

    train: str | None = None
    """A JSONL, JSON or Parquet file, a Hub dataset as NAME[:CONFIG][@SPLIT], or the built-in task `addition`."""
    val: str | None = None
    """Validation rows, in the same forms. Unset: no validation."""
    system_prompt: str | None = None
    """System message for every row that has none of its own."""
    thinking: bool | None = None
    """The chat template's `enable_thinking` switch (Qwen3). Unset: the template's default."""
    max_prompt_tokens: int | None = _bounded(None, at_least=1)
    """Longer prompts are dropped and counted. Unset: the model's context less the new tokens."""


@dataclass(frozen=True)
class RewardConfig:
    """How completions are scored."""

    fn: tuple[str, ...] = ("math",)
    """One or more of: `math`, `last_number`, FILE.py:FUNCTION, MODULE:FUNCTION."""
    weights: tuple[float, ...] = ()
    """One weight for each function. Unset: 1 each."""
    timeout: float = _bounded(60.0, above=0)
    """Seconds for one call. A call that takes longer is killed and counted; its samples get no reward."""
    workers: int | None = _bounded(None, at_least=1)
    """Scoring processes for each engine of the generator. Unset: as many as it has cores, up to 4."""


@dataclass(frozen=True)
class RolloutConfig:
    """How completions are sampled. Counts are global, whatever the number of ranks."""

    prompts_per_step: int = _bounded(32, at_least=1)
    """Prompts in one step."""
    samples_per_prompt: int = _bounded(8, at_least=2)
    """Completions for each prompt: the group within which rewards are compared."""
    max_new_tokens: int = _bounded(512, at_least=1)
    """Longest completion, in tokens."""
    temperature: float = _bounded(1.0, at_least=0.01)
    """Divides the logits, in the generator and in the trainer."""
    top_p: float = _bounded(1.0, above=0, at_most=1)
    """Keep the likeliest tokens that add up to this probability, on both sides. 1 keeps all."""
    top_k: int = _bounded(0, at_least=0)
    """Keep this many of the likeliest tokens, on both sides. 0 keeps all."""
    ignore_eos: bool = False
    """Never stop before the longest completion; for benchmarks."""
    cuda_graphs: bool = True
    """Decode with CUDA graphs on a GPU. Without them a run starts sooner and generates more slowly."""
    tp: int | None = _bounded(None, at_least=1)
    """Tensor-parallel size of the generator. Unset: the trainer's, which sharing the weights needs."""
    weights: Literal["auto", "shared", "streamed"] = "auto"
    """The generator reads the trainer's tensors, or is sent a copy. auto shares wherever the layouts agree."""


@dataclass(frozen=True)
class AdvantageConfig:
    """How a group's rewards become advantages."""

    baseline: Literal["mean", "leave-one-out"] = "mean"
    """Subtract the mean reward of the whole group, or of its other samples."""
    scale: Literal["std", "none"] = "std"
    """Divide by the standard deviation of the group's rewards, or by nothing."""


@dataclass(frozen=True)
class LossConfig:
    """The clipped policy loss, averaged over all sampled tokens of an update."""

    clip_low: float = _bounded(0.2, at_least=0, at_most=1)
    """The probability ratio is clipped from below at 1 minus this."""
    clip_high: float = _bounded(0.2, at_least=0)
    """The probability ratio is clipped from above at 1 plus this."""
    kl_coef: float = _bounded(0.0, at_least=0)
    """Weight of the KL divergence to the starting model. At 0 no reference model is loaded."""
    importance_cap: float | None = _bounded(2.0, above=0)
    """Weigh each token by its trainer/generator probability ratio, truncated here. None: no weights."""


@dataclass(frozen=True)
class OptimConfig:
    """AdamW and its learning rate. The schedule counts optimizer updates."""

    lr: float = _bounded(1e-6, at_least=0)
    """Peak learning rate."""
    warmup_updates: int = _bounded(0, at_least=0)
    """Updates over which the rate rises linearly to its peak."""
    decay: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up."""
    decay_updates: int | None = _bounded(None, at_least=1)
    """The update at which the decay reaches the lowest rate. Unset: the run's last, fixed when it starts."""
    min_lr: float = _bounded(0.0, at_least=0)
    """The lowest rate of a decay."""
    beta1: float = _bounded(0.9, at_least=0, below=1)
    """Decay of Adam's first moment."""
    beta2: float = _bounded(0.999, at_least=0, below=1)
    """Decay of Adam's second moment."""
    eps: float = _bounded(1e-8, above=0)
    """Added to Adam's denominator."""
    weight_decay: float = _bounded(0.0, at_least=0)
    """Decoupled weight decay; norms and biases are exempt."""
    clip_grad: float = _bounded(1.0, at_least=0)
    """Largest gradient norm. 0 turns clipping off."""
    max_skips: int = _bounded(3, at_least=0)
    """An update whose gradient is not finite is skipped. More than this many in a row stop the run."""


@dataclass(frozen=True)
class TrainConfig:
    """How a batch goes through the trainer. These change time and memory, never the result."""

    micro_batch_tokens: int | None = _bounded(None, at_least=1)
    """Token budget of a micro-batch; a longer sequence goes alone. Unset: planned from free memory."""
    packing: Literal["mffd", "ffd"] = "mffd"
    """Bin packing: modified first-fit decreasing, or plain."""
    share_prompts: bool = True
    """Compute a prompt once for all its completions in a micro-batch."""
    recompute: bool | None = None
    """Recompute each layer's activations in the backward pass. Unset: planned from free memory."""
    logprob_chunk_tokens: int = _bounded(2048, at_least=1)
    """Tokens whose logits exist at one time."""


@dataclass(frozen=True)
class MemoryConfig:
    """Overrides of the memory plan. Whatever is unset is planned from free memory."""

    kv_cache_gib: float | None = _bounded(None, above=0)
    """Size of each rank's KV cache, in GiB."""
    sleep: bool | None = None
    """Free the KV cache while training (on a GPU)."""
    release_grads: bool | None = None
    """Free the gradient buffer while generating."""
    offload_optimizer: bool | None = None
    """Keep Adam's moments and the fp32 master weights on the host between updates."""
    offload_reference: bool | None = None
    """Keep the reference model on the host between its passes."""


@dataclass(frozen=True)
class ParallelConfig:
    """The layout of the ranks. Data parallelism takes the rest."""

    tp: int = _bounded(1, at_least=1)
    """Tensor-parallel size."""
    sp: bool = False
    """Sequence parallelism: between the projections, TP ranks split the tokens. MoE with TP always has it."""
    pp: int = _bounded(1, at_least=1)
    """Pipeline-parallel size."""
    vpp: int = _bounded(1, at_least=1)
    """Virtual pipeline stages on each rank."""
    stage_layers: tuple[int, ...] = ()
    """The number of layers in each of the pp x vpp stages, first to last. Unset: as even as can be."""
    cp: int = _bounded(1, at_least=1)
    """Context-parallel size: these ranks split each micro-batch's tokens."""
    ep: int = _bounded(1, at_least=1)
    """Expert-parallel size. It splits whole experts over the ranks of a pipeline stage, and takes no further ones."""
    timeout: float = _bounded(7200.0, at_least=1)
    """Seconds that a rank waits for the others, whose rollouts may be far longer, before the run counts as stalled."""


@dataclass(frozen=True)
class CheckpointConfig:
    """Saving. The same command resumes from the newest checkpoint in the run's folder."""

    every: int = _bounded(50, at_least=1)
    """Steps between saves. The last step is always saved."""
    keep: int = _bounded(2, at_least=0)
    """How many of the newest checkpoints stay. At 0 none is written, so the run cannot be resumed."""
    best: str | None = None
    """Also keep the checkpoint with the best value of this metric, such as val/reward."""
    best_is: Literal["max", "min"] = "max"
    """Whether the best value is the highest or the lowest."""
    time_limit: float | None = _bounded(None, above=0)
    """Seconds from the start of the process. The run saves and exits when another step might not end within them."""


@dataclass(frozen=True)
class ValConfig:
    """Validation, which also runs before the first step and after the last."""

    every: int = _bounded(10, at_least=1)
    """Steps between validations."""
    samples_per_prompt: int = _bounded(1, at_least=1)
    """Completions for each validation row."""
    temperature: float | None = _bounded(None, at_least=0)
    """0 is greedy. Unset: the rollouts' temperature."""


@dataclass(frozen=True)
class MismatchConfig:
    """Limits on mean exp|trainer logprob - generator logprob|, which is 1 when the two agree."""

    warn: float = _bounded(1.05, at_least=1)
    """Warn above this."""
    stop: float | None = _bounded(2.0, at_least=1)
    """Stop the run above this. None: never."""


@dataclass(frozen=True)
class LogConfig:
    """What is recorded besides metrics.jsonl."""

    samples: int = _bounded(16, at_least=-1)
    """Rollouts written to samples.jsonl at each step; -1 for all."""
    wandb: str | None = None
    """Log to this Weights & Biases project."""
    tensorboard: bool = False
    """Write TensorBoard events into the run's folder."""
    verbose: bool = False
    """Leave the libraries' output on the terminal instead of sending it to the run's logs/."""


@dataclass(frozen=True)
class RunConfig:
    """The options that every algorithm has."""

    steps: int = _bounded(100, at_least=1)
    """Batches to train on. A GRPO step is one rollout batch, however many updates it gets."""
    seed: int = _bounded(0, at_least=0, below=2**31)
    """Decides the order of the rows, the samples, and random weights."""
    output_dir: str = "runs/run"
    """The run's folder. A run that it already holds is resumed."""
    dry_run: bool = False
    """Read the options, the tokenizer and all data, print the plan, and load no model."""
    profile: bool = False
    """Write a torch trace of the second step (or the only one) into the run's folder."""
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    optim: OptimConfig = OptimConfig()
    train: TrainConfig = TrainConfig()
    memory: MemoryConfig = MemoryConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()

    @property
    def updates(self) -> int:
        """Optimizer updates in the whole run."""
        return self.steps

    @property
    def fewest_ranks(self) -> int:
        """The ranks that the layout takes. A run may have any multiple of them."""
        return math.lcm(self.parallel.tp * self.parallel.cp, self.parallel.ep) * self.parallel.pp

    def problems(self) -> Iterator[str]:
        """Everything wrong with these options that can be told from them alone."""
        yield from _out_of_bounds(self, "--")
        if not self.data.train:
            yield "--data.train is not set: name a file, a Hub dataset or a built-in task"
        if not self.output_dir:
            yield "--output-dir is empty"
        parallel, checkpoint = self.parallel, self.checkpoint
        if parallel.sp and parallel.tp == 1:
            yield "--parallel.sp needs a --parallel.tp above 1"
        if parallel.vpp > 1 and parallel.pp == 1:
            yield "--parallel.vpp needs a --parallel.pp above 1"
        if parallel.stage_layers and len(parallel.stage_layers) != parallel.pp * parallel.vpp:
            yield (
                f"--parallel.stage-layers has {len(parallel.stage_layers)} numbers, "
                f"but there are PP {parallel.pp} x VPP {parallel.vpp} = {parallel.pp * parallel.vpp} stages"
            )
        if min(parallel.stage_layers, default=1) < 1:
            yield "--parallel.stage-layers must give every stage at least one layer"
        if not checkpoint.keep and (checkpoint.best or checkpoint.time_limit):
            yield "--checkpoint.keep 0 writes no checkpoints, which --checkpoint.best and --checkpoint.time-limit need"
        if (checkpoint.best or "").startswith("val/") and not self.data.val:
            yield f"--checkpoint.best {checkpoint.best} needs --data.val"
        optim = self.optim
        if optim.decay == "constant" and (optim.decay_updates or optim.min_lr):
            yield "--optim.decay-updates and --optim.min-lr need --optim.decay linear or cosine"
        if optim.min_lr > optim.lr >= 0:
            yield f"--optim.min-lr ({optim.min_lr}) is above --optim.lr ({optim.lr})"
        horizon = optim.decay_updates or self.updates
        if optim.decay != "constant" and optim.warmup_updates >= horizon:
            yield (
                f"--optim.warmup-updates ({optim.warmup_updates}) leaves no room for a decay "
                f"that ends at update {horizon} (--optim.decay-updates)"
            )


@dataclass(frozen=True)
class GRPOConfig(RunConfig):
    """Train a language model with GRPO. With neither --recipe nor --data.train, this is the quick start."""

    output_dir: str = "runs/grpo"
    """The run's folder. A run that it already holds is resumed."""
    updates_per_step: int = _bounded(1, at_least=1)
    """Optimizer updates for each rollout batch, each on its own part of the batch."""
    reward: RewardConfig = RewardConfig()
    rollout: RolloutConfig = RolloutConfig()
    advantage: AdvantageConfig = AdvantageConfig()
    loss: LossConfig = LossConfig()
    val: ValConfig = ValConfig()
    mismatch: MismatchConfig = MismatchConfig()

    @property
    def updates(self) -> int:
        return self.steps * self.updates_per_step

    @property
    def fewest_ranks(self) -> int:
        return math.lcm(super().fewest_ranks, self.rollout.tp or 1)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        functions, weights = self.reward.fn, self.reward.weights
        if not functions:
            yield "--reward.fn names no function"
        if weights and len(weights) != len(functions):
            yield f"--reward.weights has {len(weights)} values for the {len(functions)} functions of --reward.fn"
        samples = self.rollout.prompts_per_step * self.rollout.samples_per_prompt
        if self.updates_per_step > samples > 0:
            yield f"--updates-per-step ({self.updates_per_step}) is more than the {samples} samples of a step"
        if self.rollout.top_k == 1:
            yield "--rollout.top-k 1 makes all samples of a group equal, so nothing can be learned"


def checked[C: RunConfig](config: C) -> C:
    """Refuse bad options."""
    if problems := list(config.problems()):
        raise UsageError("\n".join(problems))
    return config


def with_horizon[C: RunConfig](config: C, earlier: int | None = None) -> C:
    """Fix where an open decay ends, so that the stored options state it. A resumed run keeps its `earlier` end."""
    if config.optim.decay != "constant" and config.optim.decay_updates is None:
        return checked(replace(config, optim=replace(config.optim, decay_updates=earlier or config.updates)))
    return config


def _out_of_bounds(section: Any, prefix: str) -> Iterator[str]:
    for option in fields(section):
        value, flag = getattr(section, option.name), prefix + option.name.replace("_", "-")
        if is_dataclass(value):
            yield from _out_of_bounds(value, flag + ".")
        elif any(
            isinstance(x, float) and not math.isfinite(x) for x in (value if isinstance(value, tuple) else [value])
        ):
            yield f"{flag} must be finite, not {value}"
        elif value is not None:
            for kind, bound in option.metadata.items():
                if not _COMPARISONS[kind](value, bound):
                    yield f"{flag} must be {kind.replace('_', ' ')} {bound}, not {value}"
