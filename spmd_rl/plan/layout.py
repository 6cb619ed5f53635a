"""The arithmetic of a layout: whether a model can be split that way, and whether the generator can share the result."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from spmd_rl.config import ParallelConfig, RolloutConfig
from spmd_rl.config.models import REFERENCE
from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import Pretrained

PREFILL_TOKENS = {"cuda": 8192, "cpu": 2048}  # in one step of the engine
INT8_SCALE_BYTES = 4  # in an int8 cache, for a head's key and value together
_EXPERT_ALIGNMENT = 8  # a grouped product needs rows of a multiple of 16 bytes


@dataclass(frozen=True)
class EngineLayout:
    """How the generator is split. Each run of `tp` neighbouring ranks is one engine."""

    tp: int = 1
    ep: int = 1  # neighbouring ranks that hold a layer's experts between them; their engines step together
    why_streamed: str | None = None  # None if the weights are shared
    kv_dtype: str = "auto"
    weight_dtype: str = "model"

    @property
    def shared(self) -> bool:
        return self.why_streamed is None

    @property
    def engines_in_step(self) -> int:
        """The number of engines that share experts, and so run each step together."""
        return max(self.ep // self.tp, 1)

    def cache_bytes(self, model: Pretrained, device_type: str = "cuda") -> tuple[int, int]:
        """Return the bytes that a rank's cache takes for each token, and those for each sequence.

        `auto` needs room for the model's type, in case the trial speaks against int8. A CPU only rounds as int8 does.
        """
        if self.kv_dtype == "int8" and device_type == "cuda":
            entry = 2 * model.attention.head_dim
            per_token, per_sequence = model.cache_bytes(self.tp, 1)
            return per_token // entry * (entry + INT8_SCALE_BYTES), per_sequence // entry * (entry + INT8_SCALE_BYTES)
        value_bytes = 1 if self.kv_dtype == "fp8" else model.dtype.itemsize
        return model.cache_bytes(self.tp, value_bytes, device_type)

    def describe(self) -> str:
        if self.shared:
            return "shared: the generator is split like the trainer, so it reads the trainer's tensors"
        return f"streamed to the generator before each rollout, because {self.why_streamed}"


def check_layout(model: Pretrained, parallel: ParallelConfig, ranks: int, *others: Pretrained) -> None:
    """Refuse a layout that these ranks, the policy or the other models cannot have."""
    problems = list(_layout_problems(model, parallel, ranks))
    if not problems:
        problems += _stages_without_adapters(model, parallel)
    for other in others:
        problems += _layout_problems(other, _with_even_stages(parallel), ranks)
    has_experts = model.experts or any(other.experts for other in others)
    if parallel.ep > 1 and not has_experts:
        problems.append(f"--parallel.ep {parallel.ep} needs a model with experts, and {model.options.name} has none")
    if problems:
        raise UsageError("\n".join(dict.fromkeys(problems)))


def layout_of_extra_model(role: str, parallel: ParallelConfig) -> ParallelConfig:
    """--parallel.stage-layers counts the policy's layers, which only the reference is sure to have too."""
    if role == REFERENCE:
        return parallel
    return _with_even_stages(parallel)


def describe_layout(parallel: ParallelConfig, ranks: int) -> str:
    text = f"DP {ranks // (parallel.tp * parallel.cp * parallel.pp)}"
    for name, size in (("TP", parallel.tp), ("CP", parallel.cp), ("PP", parallel.pp)):
        if size > 1:
            text += f" x {name} {size}"
    if parallel.ep > 1:
        text += f" with EP {parallel.ep}"
    return text


def stage_layers(model: Pretrained, parallel: ParallelConfig) -> list[int]:
    """Return the number of layers in each pipeline stage. Stage `i` is on pipeline rank `i % pp`."""
    if parallel.stage_layers:
        return list(parallel.stage_layers)
    stages = parallel.pp * parallel.vpp
    fewest, spare = divmod(model.config.num_hidden_layers, stages)
    counts = [fewest] * stages
    for stage in range(1, spare + 1):  # from the second on, since the ends have the embedding and the head
        counts[stage] += 1
    return counts


def expert_tp(parallel: ParallelConfig) -> int:
    """Return the number of ranks that split one expert. Under EP no expert is split, as in vLLM."""
    return parallel.tp if parallel.ep == 1 else 1


def count_trainer_groups(parallel: ParallelConfig, ranks: int, has_experts: bool) -> int:
    """Count the groups of more than one rank that `trainer.megatron.groups.connect` uses. Each has a communicator."""
    replicas = ranks // (parallel.tp * parallel.pp)
    sizes = [ranks, parallel.cp, parallel.pp]
    sizes += [size for size in (parallel.tp, replicas) if size < ranks]  # or the world's group serves
    if has_experts:
        expert_ranks = parallel.ep * expert_tp(parallel)
        expert_replicas = ranks // (expert_ranks * parallel.pp)
        sizes += [parallel.ep, expert_tp(parallel), expert_ranks, expert_replicas]
    return sum(size > 1 for size in sizes)


def has_sequence_parallelism(model: Pretrained, parallel: ParallelConfig) -> bool:
    return parallel.tp > 1 and (parallel.sp or model.experts > 0)


def engine_layout(model: Pretrained, parallel: ParallelConfig, rollout: RolloutConfig, ranks: int) -> EngineLayout:
    """Return the generator's layout, which is the trainer's own if that is possible and allowed."""
    tp = rollout.tp or parallel.tp
    ep = parallel.ep if model.experts else 1
    if ranks % tp:
        raise UsageError(f"--rollout.tp {tp} does not divide the number of ranks, {ranks}")
    reason = _why_streamed(model, parallel, rollout, tp, ep)
    if reason is None:
        return EngineLayout(tp, ep, None, rollout.kv_dtype, rollout.weight_dtype)
    if rollout.weights == "shared":
        raise UsageError(f"--rollout.weights shared is impossible, because {reason}")

    if ep > 1 and model.experts % math.lcm(ep, tp) == 0:
        ep = math.lcm(ep, tp)
        ranks_per_expert = 1
    else:
        ep = 1
        ranks_per_expert = tp
    problems = list(_tp_problems(model, "--rollout.tp", tp, ranks_per_expert))
    if problems:
        raise UsageError("\n".join(problems))
    return EngineLayout(tp, ep, reason, rollout.kv_dtype, rollout.weight_dtype)


def _why_streamed(model: Pretrained, parallel: ParallelConfig, rollout: RolloutConfig, tp: int, ep: int) -> str | None:
    """Say why a generator with this TP and EP cannot read the trainer's tensors, or return None if it can."""
    if parallel.pp > 1:
        return f"the trainer has PP {parallel.pp}, and an engine needs all layers"
    if tp != parallel.tp:
        return f"the generator has TP {tp} and the trainer TP {parallel.tp}"
    if ep > 1 and ep % tp:
        return f"EP {ep} is no multiple of TP {tp}, as vLLM's must be"
    if model.shared_width and not model.has_experts_beside_mlp and ep > tp > 1:
        return f"vLLM would not split the shared expert at TP {tp} with EP {ep}"
    if rollout.weights == "streamed":
        return "of --rollout.weights streamed"
    return None


def _with_even_stages(parallel: ParallelConfig) -> ParallelConfig:
    return replace(parallel, stage_layers=())


def _layout_problems(model: Pretrained, parallel: ParallelConfig, ranks: int) -> Iterator[str]:
    yield from _rank_problems(parallel, ranks)
    yield from _tp_problems(model, "--parallel.tp", parallel.tp, expert_tp(parallel))
    yield from _cp_problems(model, parallel.tp, parallel.cp)
    if model.experts % parallel.ep:
        yield f"--parallel.ep {parallel.ep} does not divide the {model.experts} experts of {model.options.name}"
    yield from _pp_problems(model, parallel)


def _rank_problems(parallel: ParallelConfig, ranks: int) -> Iterator[str]:
    ranks_of_a_copy = parallel.tp * parallel.cp * parallel.pp
    ranks_of_a_stage = ranks // parallel.pp
    if ranks % ranks_of_a_copy:
        yield (
            f"--parallel.tp {parallel.tp} x --parallel.cp {parallel.cp} x --parallel.pp {parallel.pp} = "
            f"{ranks_of_a_copy} does not divide the number of ranks, {ranks}"
        )
    elif ranks_of_a_stage % parallel.ep:
        yield (
            f"--parallel.ep {parallel.ep} does not divide the {ranks} / {parallel.pp} = {ranks_of_a_stage} ranks "
            "of a pipeline stage"
        )


def _tp_problems(model: Pretrained, flag: str, tp: int, ranks_per_expert: int) -> Iterator[str]:
    name = model.options.name
    if tp > 1 and model.beside_the_stream:
        yield f"{flag} {tp}: tensor parallelism is not supported for the {model.beside_the_stream} of {name}"
        return
    if model.expert_width % (ranks_per_expert * _EXPERT_ALIGNMENT):
        yield (
            f"{flag} {tp} leaves a rank {model.expert_width} / {ranks_per_expert} units of each expert of {name}, "
            f"which must be a multiple of {_EXPERT_ALIGNMENT}"
        )
    for what, size in model.split_sizes().items():
        if size % tp:
            yield f"{flag} {tp} does not divide the {size} {what} of {name}"


def _cp_problems(model: Pretrained, tp: int, cp: int) -> Iterator[str]:
    if cp == 1:
        return
    name = model.options.name
    heads = model.config.num_attention_heads
    obstacle = model.without_context_parallelism
    if obstacle:
        yield f"--parallel.cp {cp}: context parallelism is not supported for the {obstacle} of {name}"
    elif heads % (tp * cp):
        yield f"--parallel.tp {tp} x --parallel.cp {cp} = {tp * cp} does not divide the {heads} query heads of {name}"


def _pp_problems(model: Pretrained, parallel: ParallelConfig) -> Iterator[str]:
    name = model.options.name
    layers = model.config.num_hidden_layers
    staged_layers = sum(stage_layers(model, parallel))
    stages = parallel.pp * parallel.vpp
    if stages > 1 and model.beside_the_stream:
        yield (
            f"--parallel.pp {parallel.pp}: pipeline parallelism is not supported for the {model.beside_the_stream} "
            f"of {name}"
        )
    elif staged_layers != layers:
        yield f"--parallel.stage-layers adds up to {staged_layers}, but {name} has {layers} layers"
    elif stages > layers:
        yield (
            f"--parallel.pp {parallel.pp} x --parallel.vpp {parallel.vpp} = {stages} stages, "
            f"but {name} has {layers} layers"
        )


def _stages_without_adapters(model: Pretrained, parallel: ParallelConfig) -> Iterator[str]:
    """Megatron's optimizer and schedule need something to train on every pipeline stage."""
    if model.adapter is None:
        return
    bounds = [0, *itertools.accumulate(stage_layers(model, parallel))]
    for first, end in itertools.pairwise(bounds):
        if not any(first <= site.layer < end for site in model.adapter.targets):
            yield (
                f"the pipeline stage of layers {first} to {end - 1} would have no adapter to train; "
                "widen --lora.targets, or change --parallel.pp or --parallel.stage-layers"
            )
