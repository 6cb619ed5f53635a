"""The options that every training program has."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from spmd_rl.config.limits import LEARNING_RATE, NUMBER, RANKS
from spmd_rl.config.lora import LoraConfig
from spmd_rl.config.options import Options, refuse_problems
from spmd_rl.config.plan import PlanConfig
from spmd_rl.config.quant import QuantConfig
from spmd_rl.config.section import Section
from spmd_rl.config.values import DefaultCount, bounded
from spmd_rl.errors import UsageError

_COSTS = re.compile(  # the metrics of which less is better
    r"(\w+_)?(loss|kl)|(mismatch|time|memory)/.*|completion/truncated|reward/(missing|timeouts|no_signal)"
    r"|env/(tool_errors|timeout|died|max_turns)|custom/(\w+_)?(loss|error|kl)|critic/loss|reward/errors"
    r"|(?!reward/|custom/).+/((\w+_)?(loss|kl)|completion/truncated)"  # of one validation set
)


@dataclass(frozen=True)
class ModelConfig(Section):
    """The policy to train."""

    section_name = "model"

    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The Hub name or folder of a model of a supported family, of an adapter, or of a checkpoint."""
    tokenizer: str | None = None
    """The Hub name or folder of the tokenizer, if it is not the model's own."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub."""
    chat_template: str | None = None
    """A Jinja file that replaces the tokenizer's chat template, in the exported model too."""
    random_init: bool = False
    """Start from random weights; the model then needs only a config.json."""
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The dtype of weights and activations; auto is bf16 on a GPU and fp32 on a CPU. Gradients and Adam are fp32.
    fp16 has a far smaller mismatch than bf16, but some models overflow it. On a GPU, auto keeps the model of an fp16
    run in fp16."""
    trust_remote_code: bool = False
    """Run the tokenizer's custom code. A model's own code is never needed, and never run."""
    router_aux_coef: float = bounded(0.0, ge=0)
    """The weight of an MoE's load-balancing loss. That loss is per micro-batch, so it depends on the packing."""
    router_replay: bool = False
    """In an MoE, make the trainer use the experts that the generator chose. That lowers the mismatch."""
    train_vision: bool = False
    """Train the vision tower and its projection too, with the same optimizer. By default they are frozen."""


@dataclass(frozen=True)
class DataConfig(Section):
    """Where the rows come from."""

    section_name = "data"

    train: str | tuple[str, ...] | None = None
    """The training rows: JSONL, JSON, Parquet, CSV or TSV files, globs, Hub datasets as NAME[:CONFIG][@SPLIT],
    or a built-in task: `addition` or `circles`."""
    val: str | tuple[str, ...] | None = None
    """The validation sets, in the forms of --data.train. Unset: no validation."""
    weights: tuple[float, ...] = bounded((), gt=0)
    """One weight for each training source, which gives weight / sum(weights) of the rows. Unset: by their sizes."""
    columns: tuple[str, ...] = ()
    """Read columns under other names, each as NAME=COLUMN, such as `question=Frage`."""
    encoding: str | None = None
    """The encoding of text files, such as cp1252. Unset: UTF-8, or UTF-16 or UTF-32 if the first bytes show that."""
    decimal_comma: bool | None = None
    """Read an answer such as 1,5 in a CSV file as 1.5. Unset: no, but such an answer between semicolons is refused."""
    system_prompt: str | None = None
    """The system message for every row that has none of its own."""
    thinking: bool | None = None
    """The chat template's `enable_thinking` switch, for rows without their own. Unset: the template's default."""
    max_pixels: int | None = bounded(None, ge=1)
    """The most pixels of a picture that the model gets. Its processor scales down to that. Unset: its own limit."""

    def sources(self, validation: bool = False) -> tuple[str, ...]:
        sources = self.val if validation else self.train
        if isinstance(sources, str):
            return (sources,)
        return tuple(sources or ())

    def problems(self) -> Iterator[str]:
        count = len(self.sources())
        if self.weights and len(self.weights) != count:
            yield f"--data.weights has {len(self.weights)} values for the {count} sources of --data.train"
        if not self.train:
            yield "--data.train is not set: name a file, a Hub dataset or a built-in task"
        if not _are_distinct_pairs(self.columns):
            yield f"--data.columns takes NAME=COLUMN, with no name or column twice, not {' '.join(self.columns)}"
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            yield f"--data.encoding {self.encoding} is not a text encoding"


def _are_distinct_pairs(pairs: tuple[str, ...]) -> bool:
    """Tell whether each is NAME=COLUMN, with no name or column twice."""
    names = set()
    columns = set()
    for pair in pairs:
        name, _, column = pair.lower().partition("=")
        if not name or not column or name in names or column in columns:
            return False
        names.add(name)
        columns.add(column)
    return True


@dataclass(frozen=True)
class OptimConfig(Section):
    """AdamW and its learning rate. The schedule counts optimizer updates."""

    section_name = "optim"

    lr: float = bounded(1e-6, ge=0, le=LEARNING_RATE)
    """The peak learning rate."""
    warmup_updates: int = bounded(0, ge=0)
    """The number of updates over which the learning rate rises linearly to its peak."""
    warmup_share: float = bounded(0.0, ge=0, lt=1)
    """In place of --optim.warmup-updates: warm up for ceil(share x N) updates, where N is --optim.decay-updates
    or else all updates of the run."""
    decay: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    decay_updates: int | None = bounded(None, ge=1)
    """The update at which the decay reaches --optim.min-lr. Unset: the run's last update, as of its first start."""
    min_lr: float = bounded(0.0, ge=0, le=LEARNING_RATE)
    """The learning rate at the end of a decay."""
    beta1: float = bounded(0.9, ge=0, lt=1)
    """The decay of Adam's first moment."""
    beta2: float = bounded(0.999, ge=0, lt=1)
    """The decay of Adam's second moment."""
    eps: float = bounded(1e-8, gt=0)
    """The epsilon in Adam's denominator."""
    weight_decay: float = bounded(0.0, ge=0)
    """Decoupled weight decay; norms and biases are exempt."""
    clip_grad: float = bounded(1.0, ge=0)
    """Clip the gradient's norm to this. 0 turns clipping off."""
    max_skips: int = bounded(3, ge=0)
    """An update whose gradient is not finite is skipped. More than this many in a row stop the run."""
    dither: bool = True
    """In 16 bits, start each fp32 master at a random value that rounds to its weight, so that small updates count."""


@dataclass(frozen=True)
class TrainConfig(Section):
    """How a batch goes through the trainer. All but a batch size and `products` change only time and memory."""

    section_name = "train"

    micro_batch_tokens: int | None = bounded(None, ge=1)
    """The most tokens in a micro-batch; a longer sequence goes alone. Unset: planned from free memory."""
    share_prompts: bool = True
    """Compute a prompt once for all its completions in a micro-batch."""
    recompute: bool | None = None
    """Recompute each layer's activations in the backward pass. Unset: planned from free memory."""
    logprob_chunk_tokens: int = bounded(2048, ge=1)
    """The number of tokens whose logits are computed at once."""
    keep_logits: bool | None = None
    """Keep all logits for the backward pass, which otherwise computes them again. Unset: planned from free memory."""
    products: Literal["model", "fp8"] = "model"
    """The type in which the dense projections of the policy and its reference multiply. fp8 is faster, needs an H100
    or a later GPU, and raises the mismatch."""
    keep_fp8_weights: bool | None = None
    """With fp8 products, round the weights once for all micro-batches. Unset: planned from free memory."""


@dataclass(frozen=True)
class TrainerMemoryConfig(Section):
    """Overrides of the memory plan. Whatever is unset is planned from free memory."""

    section_name = "memory"

    offload_optimizer: bool | None = None
    """Keep Adam's moments and the fp32 master weights on the host. They pass through the device a slice at a time."""


@dataclass(frozen=True)
class ParallelConfig(Section):
    """The layout of the ranks. The data-parallel size is ranks / (tp x pp x cp)."""

    section_name = "parallel"

    tp: int = bounded(1, ge=1, le=RANKS)
    """The tensor-parallel size."""
    sp: bool = False
    """Sequence parallelism: between the projections, TP ranks split the tokens. MoE with TP always has it."""
    pp: int = bounded(1, ge=1, le=RANKS)
    """The pipeline-parallel size."""
    vpp: int = bounded(1, ge=1, le=RANKS)
    """The number of virtual pipeline stages on each rank."""
    stage_layers: tuple[int, ...] = bounded((), ge=1)
    """The number of layers in each of the pp x vpp stages, first to last. Unset: as even as can be."""
    cp: int = bounded(1, ge=1, le=RANKS)
    """The context-parallel size: these ranks split each micro-batch's tokens."""
    ep: int = bounded(1, ge=1, le=RANKS)
    """The expert-parallel size: the experts are divided among this many of a pipeline stage's ranks."""
    timeout: float = bounded(7200.0, ge=1)
    """The seconds that a rank waits for the others before the run counts as stalled. Allow for long rollouts."""


@dataclass(frozen=True)
class CheckpointConfig(Section):
    """Saving. The same command resumes from the newest checkpoint in the run's folder."""

    section_name = "checkpoint"

    every: int = bounded(50, ge=1)
    """Save a checkpoint every this many steps. The last step is always saved."""
    keep: int = bounded(2, ge=0)
    """How many of the newest checkpoints to keep. At 0 none is written, so the run cannot be resumed."""
    best: str | None = None
    """Also keep the checkpoint with the best value of this metric, such as val/reward."""
    best_is: Literal["auto", "max", "min"] = "auto"
    """Whether the best value is the highest or the lowest. auto: the lowest of a loss, a KL, an error or a time."""
    time_limit: float | None = bounded(None, gt=0)
    """A limit in seconds since the program's start. The run saves and exits when another step might exceed it."""

    @property
    def ranking(self) -> tuple[str, str] | None:
        """The metric that ranks the checkpoints, and whether its `max` or its `min` is best."""
        if self.best is None:
            return None
        if self.best_is != "auto":
            return self.best, self.best_is
        if _COSTS.fullmatch(self.best.removeprefix("val/")):
            return self.best, "min"
        return self.best, "max"


@dataclass(frozen=True)
class ValConfig(Section):
    """Validation, which also runs before the first step and after the last."""

    section_name = "val"

    every: int = bounded(10, ge=1)
    """Validate every this many steps."""
    patience: int | None = bounded(None, ge=1)
    """End the run once this many validations in a row have not beaten the best one: in --checkpoint.best if that is
    a validation's metric, or else in val/reward or val/loss."""


@dataclass(frozen=True)
class LogConfig(Section):
    """What is recorded besides metrics.jsonl."""

    section_name = "log"

    samples: int = bounded(16, ge=-1)
    """How many samples to write to samples.jsonl at each step; -1 writes all."""
    token_samples: int = bounded(4, ge=0)
    """For how many of a step's logged samples to write each token's logprob, entropy, advantage and mismatch."""
    wandb: str | None = None
    """Log to this Weights & Biases project."""
    name: str | None = None
    """The run's name in Weights & Biases. Unset: the name of its folder."""
    tensorboard: bool = False
    """Write TensorBoard events into the run's folder."""
    verbose: bool = False
    """Leave the libraries' output on the terminal instead of sending it to the run's logs/."""


@dataclass(frozen=True)
class HubConfig(Section):
    """Where the final model goes besides the run's folder."""

    section_name = "hub"

    push: str | None = None
    """Push the final model to this Hub repository, NAME or OWNER/NAME. It is created before the run starts."""
    private: bool = True
    """Make a new repository private, and refuse one that is public."""


@dataclass(frozen=True)
class RunConfig(Options):
    """The options that every algorithm has."""

    steps: int = bounded(DefaultCount(100), ge=1)
    """The number of batches to train on. A GRPO step is one rollout batch, however many updates it gets."""
    epochs: float | None = bounded(None, gt=0)
    """In place of --steps: train for ceil(epochs x training rows / rows in a step) steps."""
    seed: int = bounded(0, ge=0, lt=2**31)
    """The seed for the order of the rows, the sampling, the dither and random weights."""
    output_dir: str = "runs/run"
    """The run's folder. A run that it already holds is resumed."""
    dry_run: bool = False
    """Check the options, the tokenizer and all rows, and print the plan, without loading a model."""
    rehearse: bool = False
    """Run a few steps in this process as one rank of a job of --plan.gpus, and report their memory and time."""
    profile: bool = False
    """Write a torch trace of the second step (or the only one) into the run's folder."""
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    optim: OptimConfig = OptimConfig()
    train: TrainConfig = TrainConfig()
    memory: TrainerMemoryConfig = TrainerMemoryConfig()
    parallel: ParallelConfig = ParallelConfig()
    plan: PlanConfig = PlanConfig()
    lora: LoraConfig = LoraConfig()
    quant: QuantConfig = QuantConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    val: ValConfig = ValConfig()
    log: LogConfig = LogConfig()
    hub: HubConfig = HubConfig()

    @property
    def rows_per_step(self) -> int:
        raise NotImplementedError

    @property
    def updates_in_a_step(self) -> float:
        return self.updates / self.steps

    @property
    def updates(self) -> int:
        """The number of optimizer updates in the whole run."""
        return self.steps

    @property
    def steps_before_learning(self) -> int:
        """The number of first steps that leave the policy as it is, so that no validation can improve in them."""
        return 0

    @property
    def fewest_ranks(self) -> int:
        """The number of ranks that the layout needs. A run may have any multiple of it."""
        return math.lcm(self.parallel.tp * self.parallel.cp, self.parallel.ep) * self.parallel.pp

    def problems(self) -> Iterator[str]:
        yield from self.quant.problems()
        yield from self.lora.problems()
        yield from self.data.problems()
        if not self.output_dir:
            yield "--output-dir is empty"
        if self.val.patience and not self.data.val:
            yield "--val.patience needs --data.val"
        yield from self.plan.problems(self.dry_run, self.rehearse, self.parallel.pp)
        yield from self._layout_problems()
        yield from self._checkpoint_problems()
        yield from self._schedule_problems()

    def _layout_problems(self) -> Iterator[str]:
        parallel = self.parallel
        if parallel.sp and parallel.tp == 1:
            yield "--parallel.sp needs a --parallel.tp above 1"
        if parallel.vpp > 1 and parallel.pp == 1:
            yield "--parallel.vpp needs a --parallel.pp above 1"
        if parallel.stage_layers and len(parallel.stage_layers) != parallel.pp * parallel.vpp:
            yield (
                f"--parallel.stage-layers has {len(parallel.stage_layers)} numbers, "
                f"but there are PP {parallel.pp} x VPP {parallel.vpp} = {parallel.pp * parallel.vpp} stages"
            )

    def _checkpoint_problems(self) -> Iterator[str]:
        checkpoint = self.checkpoint
        if not checkpoint.keep and (checkpoint.best or checkpoint.time_limit):
            yield "--checkpoint.keep 0 writes no checkpoints, which --checkpoint.best and --checkpoint.time-limit need"
        if (checkpoint.best or "").startswith("val/") and not self.data.val:
            yield f"--checkpoint.best {checkpoint.best} needs --data.val"

    def _schedule_problems(self) -> Iterator[str]:
        optim = self.optim
        if optim.decay == "constant" and (optim.decay_updates or optim.min_lr):
            yield "--optim.decay-updates and --optim.min-lr need --optim.decay linear or cosine"
        if optim.min_lr > optim.lr >= 0:
            yield f"--optim.min-lr ({optim.min_lr}) is above --optim.lr ({optim.lr})"
        if self.updates > NUMBER:
            yield f"--steps {self.steps} makes {self.updates:,} updates, and the limit is {NUMBER:,}"
        if self.epochs and optim.decay_updates is None:  # the last update is not known until the rows are counted
            return
        horizon = optim.decay_updates or self.updates
        if optim.decay != "constant" and not optim.warmup_share and optim.warmup_updates >= horizon:
            yield (
                f"--optim.warmup-updates ({optim.warmup_updates}) leaves no room for a decay "
                f"that ends at update {horizon} (--optim.decay-updates)"
            )


def round_up(number: float) -> int:
    """Round up, but not for a float's own error: 0.07 x 100 is 7."""
    return math.ceil(round(number, 9))


def with_steps[C: RunConfig](config: C, rows: int) -> C:
    """Count the steps of --epochs, now that the rows are known."""
    if not config.epochs:
        return config
    steps = max(round_up(config.epochs * rows / config.rows_per_step), 1)
    if steps > NUMBER:
        raise UsageError(f"--epochs {config.epochs:g} makes {steps:,} steps, and the limit is {NUMBER:,}")
    refuse_problems(replace(config, steps=steps, epochs=None))
    return replace(config, steps=steps)


def with_horizon[C: RunConfig](config: C, earlier: int | None = None) -> C:
    """Fill in the updates at which the warm-up and the decay end, so that the stored options state them.

    A resumed run keeps its `earlier` end of the decay.
    """
    optim = config.optim
    if optim.decay != "constant" and optim.decay_updates is None:
        optim = replace(optim, decay_updates=earlier or config.updates)
    if optim.warmup_share:
        updates = optim.decay_updates or config.updates
        optim = replace(optim, warmup_updates=min(round_up(optim.warmup_share * updates), updates - 1))
    if optim == config.optim:
        return config
    config = replace(config, optim=optim)
    refuse_problems(config)
    return config
