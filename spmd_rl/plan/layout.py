"""The arithmetic of a layout: whether a model can be split that way, and whether the generator can share the result."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from spmd_rl.config import ParallelConfig, RolloutConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import Pretrained

_EXPERT_ALIGNMENT = 8  # a grouped product needs rows of a multiple of 16 bytes


@dataclass(frozen=True)
class EngineLayout:
    """How the generator is split. Each run of `tp` neighbouring ranks is one engine."""

    tp: int = 1
    ep: int = 1  # neighbouring ranks that hold a layer's experts between them; their engines step together
    why_streamed: str | None = None  # None if the weights are shared
    kv_dtype: str = "auto"

    @property
    def shared(self) -> bool:
        return self.why_streamed is None

    @property
    def engines_in_step(self) -> int:
        """Those that share experts, and so run each step together."""
        return max(self.ep // self.tp, 1)

    def cache_bytes(self, model: Pretrained) -> tuple[int, int]:
        """A rank's, for each token and for each sequence."""
        return model.cache_bytes(self.tp, 1 if self.kv_dtype == "fp8" else model.dtype.itemsize)

    def describe(self) -> str:
        if self.shared:
            return "shared: the generator is split like the trainer, so it reads the trainer's tensors"
        return f"streamed to the generator before each rollout, because {self.why_streamed}"


def check_layout(model: Pretrained, parallel: ParallelConfig, ranks: int, *others: Pretrained) -> None:
    """Refuse a layout that these ranks or these models cannot have."""
    problems = list(_problems(model, parallel, ranks))
    problems += () if problems else _stages_without_adapters(model, parallel)
    for other in others:
        problems += _problems(other, evenly_staged(parallel), ranks)
    if parallel.ep > 1 and not any(each.experts for each in (model, *others)):
        problems.append(f"--parallel.ep {parallel.ep} needs a model with experts, and {model.options.name} has none")
    if problems:
        raise UsageError("\n".join(dict.fromkeys(problems)))


def evenly_staged(parallel: ParallelConfig) -> ParallelConfig:
    """The layout for another model, whose layers are not those that --parallel.stage-layers counts."""
    return replace(parallel, stage_layers=())


def describe_layout(parallel: ParallelConfig, ranks: int) -> str:
    dp = ranks // (parallel.tp * parallel.cp * parallel.pp)
    sizes = {"DP": dp, "TP": parallel.tp, "CP": parallel.cp, "PP": parallel.pp}
    product = " x ".join(f"{name} {size}" for name, size in sizes.items() if size > 1 or name == "DP")
    return product + (f" with EP {parallel.ep}" if parallel.ep > 1 else "")


def stage_layers(model: Pretrained, parallel: ParallelConfig) -> list[int]:
    """The layers of each pipeline stage. Stage `i` is on pipeline rank `i % pp`."""
    stages = parallel.pp * parallel.vpp
    each, spare = divmod(model.config.num_hidden_layers, stages)
    # Spare layers go to the middle, since the ends have the embedding and the head.
    return list(parallel.stage_layers) or [each + ((stage - 1) % stages < spare) for stage in range(stages)]


def expert_tp(parallel: ParallelConfig) -> int:
    """The ranks that split one expert. Under EP experts stay whole, as vLLM has them."""
    return parallel.tp if parallel.ep == 1 else 1


def has_sequence_parallelism(model: Pretrained, parallel: ParallelConfig) -> bool:
    return parallel.tp > 1 and (parallel.sp or model.experts > 0)


def engine_layout(model: Pretrained, parallel: ParallelConfig, rollout: RolloutConfig, ranks: int) -> EngineLayout:
    """The generator's layout: the trainer's own if that is possible and allowed."""
    tp, ep = rollout.tp or parallel.tp, parallel.ep if model.experts else 1
    if ranks % tp:
        raise UsageError(f"--rollout.tp {tp} does not divide the number of ranks, {ranks}")
    obstacles = {
        f"the trainer has PP {parallel.pp}, and an engine needs all layers": parallel.pp > 1,
        f"the generator has TP {tp} and the trainer TP {parallel.tp}": tp != parallel.tp,
        f"EP {ep} is no multiple of TP {tp}, as vLLM's must be": ep > 1 and ep % tp,
        f"vLLM would not split the shared expert at TP {tp} with EP {ep}": model.shared_width and ep > tp > 1,
        "of --rollout.weights streamed": rollout.weights == "streamed",
    }
    reason = next((reason for reason, applies in obstacles.items() if applies), None)
    if reason is None:
        return EngineLayout(tp, ep, None, rollout.kv_dtype)
    if rollout.weights == "shared":
        raise UsageError(f"--rollout.weights shared is impossible, because {reason}")
    ep = math.lcm(ep, tp) if ep > 1 and model.experts % math.lcm(ep, tp) == 0 else 1  # or TP splits every expert
    if problems := list(_tp_problems(model, "--rollout.tp", tp, tp if ep == 1 else 1)):
        raise UsageError("\n".join(problems))
    return EngineLayout(tp, ep, reason, rollout.kv_dtype)


def _problems(model: Pretrained, parallel: ParallelConfig, ranks: int) -> Iterator[str]:
    tp, cp, pp, ep, name = parallel.tp, parallel.cp, parallel.pp, parallel.ep, model.options.name
    if ranks % (tp * cp * pp):
        yield (
            f"--parallel.tp {tp} x --parallel.cp {cp} x --parallel.pp {pp} = {tp * cp * pp} "
            f"does not divide the number of ranks, {ranks}"
        )
    elif ranks // pp % ep:
        yield f"--parallel.ep {ep} does not divide the {ranks} / {pp} = {ranks // pp} ranks of a pipeline stage"
    yield from _tp_problems(model, "--parallel.tp", tp, expert_tp(parallel))

    heads, layers = model.config.num_attention_heads, model.config.num_hidden_layers
    if cp > 1 and (obstacle := model.without_context_parallelism):
        yield f"--parallel.cp {cp}: context parallelism is not supported for the {obstacle} of {name}"
    elif cp > 1 and heads % (tp * cp):
        yield f"--parallel.tp {tp} x --parallel.cp {cp} = {tp * cp} does not divide the {heads} query heads of {name}"
    if model.experts % ep:
        yield f"--parallel.ep {ep} does not divide the {model.experts} experts of {name}"
    if (total := sum(stage_layers(model, parallel))) != layers:
        yield f"--parallel.stage-layers adds up to {total}, but {name} has {layers} layers"
    elif (stages := pp * parallel.vpp) > layers:
        yield f"--parallel.pp {pp} x --parallel.vpp {parallel.vpp} = {stages} stages, but {name} has {layers} layers"


def _stages_without_adapters(model: Pretrained, parallel: ParallelConfig) -> Iterator[str]:
    """Megatron's optimizer and schedule need something to train on each."""
    for first, end in itertools.pairwise([0, *itertools.accumulate(stage_layers(model, parallel))]):
        if model.adapter and not any(first <= site.layer < end for site in model.adapter.targets):
            yield (
                f"the pipeline stage of layers {first} to {end - 1} would have no adapter to train; "
                "widen --lora.targets, or change --parallel.pp or --parallel.stage-layers"
            )


def _tp_problems(model: Pretrained, flag: str, tp: int, per_expert: int) -> Iterator[str]:
    if (width := model.expert_width) % (per_expert * _EXPERT_ALIGNMENT):
        yield (
            f"{flag} {tp} leaves a rank {width} / {per_expert} units of each expert of {model.options.name}, "
            f"which must be a multiple of {_EXPERT_ALIGNMENT}"
        )
    for what, size in model.split_sizes().items():
        if size % tp:
            yield f"{flag} {tp} does not divide the {size} {what} of {model.options.name}"
