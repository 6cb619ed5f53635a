"""The memory plan: what one rank keeps where, worked out from the model's shape before anything is loaded."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass

from spmd_rl.config import MemoryConfig, OnPolicyConfig, RunConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.footprint import FRAGMENTATION, GIB, Footprint, Workload
from spmd_rl.plan.residents import (
    OFFLOAD_OPTIMIZER,
    RECOMPUTE,
    RELEASE_GRADS,
    SLEEP,
    Phase,
    Resident,
    held,
    offloading,
    residents,
)

PREFILL_TOKENS = {"cuda": 8192, "cpu": 2048}  # in one step of the engine
_MOST_TOKENS = {"cuda": 16384, "cpu": 2048}  # a larger micro-batch is no faster
_COMFORTABLE_TOKENS = 8192  # on a GPU, a smaller one begins to wait for the host
_FEWEST_TOKENS = 2048  # below this, recomputing is faster than cutting finer
_MICRO_BATCHES_PER_STAGE = 4
_ENOUGH_SEQUENCES = 32  # few samples reach a long limit, so a cache for this many that do is worth no offloading


@dataclass(frozen=True)
class MemoryPlan:
    kv_cache_bytes: int
    micro_batch_tokens: int
    measures: frozenset[str] = frozenset()

    @property
    def smaller_cache(self) -> str:
        """The remedy when the generator runs out of memory."""
        return f"lower --memory.kv-cache-gib from {self.kv_cache_bytes / GIB:.3g}"

    def describe(self) -> str:
        taken = ", ".join(sorted(self.measures)) or "everything stays in place"
        cache = f"KV cache {self.kv_cache_bytes / GIB:.3g} GiB, " if self.kv_cache_bytes else ""
        return f"{cache}micro-batch {self.micro_batch_tokens} tokens, {taken}"


def plan_memory(
    model: Pretrained, workload: Workload, config: RunConfig, ranks: int, device: str, free: int
) -> MemoryPlan:
    """Take the cheapest measures that make the run fit into `free` bytes. Options that are set stand as they are."""
    size, given = Footprint(model, workload, config, ranks, device), MemoryConfig(**asdict(config.memory))
    models, on_gpu = residents(size, workload, config, ranks, device), device == "cuda"
    passes = [each.passes for each in models if each.passes]
    _check_fit(model, models, size, free)
    least_kv, wanted_kv = _cache_bounds(model, size, workload, given, free)
    taken = {offloading(frozen.role) for frozen in workload.frozen if frozen.offload}

    def room(phase: Phase, *also: str) -> float:
        return free - size.engine - sum(held(models, phase, {*taken, *also}).values())

    def spare(tokens: int, recompute: bool, *also: str) -> float:
        """The least that a pass with such micro-batches leaves."""
        return min(room(phase, *also) - own.training(tokens, recompute or phase == "score") for phase, own in passes)

    tokens = config.train.micro_batch_tokens
    fewest = max(workload.longest, tokens or _FEWEST_TOKENS)
    comfortable = max(workload.longest, tokens or _COMFORTABLE_TOKENS), bool(config.train.recompute)

    def is_cramped() -> bool:
        to_generate = max(least_kv, min(wanted_kv / 4, _ENOUGH_SEQUENCES * least_kv))
        to_train = spare(fewest, config.train.recompute is not False, SLEEP)
        return on_gpu and (min(to_train, room("score", SLEEP)) < 0 or room("generate", RELEASE_GRADS) < to_generate)

    def cache_is_short() -> bool:
        return SLEEP in taken and (_with_margin(room("generate")) < wanted_kv or room("generate") < size.streaming)

    # Each measure's option, and whether it is needed after those before it.
    measures: list[tuple[str, bool | None, Callable[[], bool]]] = [
        (SLEEP, on_gpu and wanted_kv > 0 and given.sleep, lambda: size.streamed > 0 or spare(*comfortable) < wanted_kv),
        *((offloading(frozen.role), frozen.offload, is_cramped) for frozen in workload.frozen),
        (OFFLOAD_OPTIMIZER, given.offload_optimizer, is_cramped),
        (RELEASE_GRADS, given.release_grads, cache_is_short),
    ]
    for measure, option, is_needed in measures:
        if is_needed() if option is None else option:
            taken.add(measure)

    if SLEEP in taken:
        _refuse_expandable_segments("the KV cache's sleep", "--memory.sleep False")
    _check_graphs(workload, config, device)
    kv_room = _with_margin(room("generate")) if SLEEP in taken else max(spare(*comfortable), room("train") / 2)
    kv_cache = max(least_kv, min(wanted_kv, int(kv_room)))
    if SLEEP not in taken:
        free -= kv_cache
    if (recompute := config.train.recompute) is None:
        recompute = room("train") < size.training(fewest, False)
    most = min(own.tokens_within(room(phase), recompute or phase == "score") for phase, own in passes)
    tokens = tokens or max(workload.longest, min(most, _most_tokens(workload, config, ranks, device)) // 256 * 256)
    return MemoryPlan(kv_cache, tokens, frozenset(taken | {RECOMPUTE} if recompute else taken))


def plan_engine(
    model: Pretrained, workload: Workload, config: RunConfig, ranks: int, device: str, free: int
) -> MemoryPlan:
    """The plan for a generator with no trainer beside it."""
    size = Footprint(model, workload, config, ranks, device)
    _check_graphs(workload, config, device)
    least_kv, wanted_kv = _cache_bounds(model, size, workload, MemoryConfig(**asdict(config.memory)), free)
    if (need := size.streamed + size.streaming + size.engine) + least_kv > free:
        raise UsageError(
            f"{model.options.name} needs {(need + least_kv) / GIB:.1f} GiB on each rank to generate, "
            f"but {free / GIB:.1f} GiB are free; use a larger --parallel.tp"
        )
    return MemoryPlan(max(least_kv, min(wanted_kv, int((free - need) / FRAGMENTATION))), 0)


def _check_fit(model: Pretrained, models: list[Resident], size: Footprint, free: int) -> None:
    """With every measure taken."""
    measures = {holding.measure for each in models for holding in each.holdings if holding.measure}
    needs = [held(models, phase, measures) for phase in ("update", "score", "generate")]
    needs[-1] |= {"streaming buffers": size.streaming} if size.streamed else {}
    for parts in (parts for parts in needs if sum(parts.values()) > free):
        remedy = "more ranks, or a larger --parallel.tp, .pp or .ep"
        remedy = "a larger --rollout.tp, or a layout that shares the weights" if parts is needs[-1] else remedy
        raise UsageError(
            f"{model.options.name} needs {sum(parts.values()) / GIB:.1f} GiB on each rank for its "
            f"{' and '.join(parts)}, but {free / GIB:.1f} GiB are free; use {remedy}"
        )


def _cache_bounds(
    model: Pretrained, size: Footprint, workload: Workload, given: MemoryConfig, free: int
) -> tuple[int, int]:
    """The bytes of KV cache that will just do, and those that are of use. The engine keeps one block back."""
    least = workload.longest * size.kv_per_token + 2 * size.kv_per_sequence
    if given.kv_cache_gib is None:
        tokens = workload.tokens if model.shares_prompts else workload.samples * workload.longest
        everything = tokens * size.kv_per_token + (workload.samples + 1) * size.kv_per_sequence
        return least, max(least, everything * workload.concurrent // workload.samples)
    if given.kv_cache_gib > free / GIB:
        raise UsageError(
            f"--memory.kv-cache-gib {given.kv_cache_gib:g} is more than the {free / GIB:.1f} GiB that are free"
        )
    if (chosen := int(given.kv_cache_gib * GIB)) < least:
        raise UsageError(
            f"--memory.kv-cache-gib {given.kv_cache_gib} cannot hold one sequence of {workload.longest} tokens, "
            f"which takes {least / GIB:.3g} GiB"
        )
    return chosen, chosen


def _with_margin(room: float) -> float:
    """A cache must not fill its room: training leaves behind kernels, workspaces and partly used blocks."""
    return room - max(room / 10, 2 * GIB)


def _most_tokens(workload: Workload, config: RunConfig, ranks: int, device: str) -> int:
    parallel = config.parallel
    most = _MOST_TOKENS[device] * parallel.cp
    if parallel.pp == 1:
        return most
    # A pipeline idles unless it has several micro-batches for each stage.
    whole = workload.tokens * (ranks // workload.engine.tp if workload.engine else 1)
    share = whole // (ranks // (parallel.tp * parallel.cp * parallel.pp))
    return min(most, max(share // (_MICRO_BATCHES_PER_STAGE * parallel.pp), _FEWEST_TOKENS))


def _check_graphs(workload: Workload, config: RunConfig, device: str) -> None:
    captures = device == "cuda" and isinstance(config, OnPolicyConfig) and config.rollout.cuda_graphs
    if captures and workload.engine and workload.engine.tp > 1:
        _refuse_expandable_segments("vLLM's all-reduce in a CUDA graph", "--rollout.no-cuda-graphs")


def _refuse_expandable_segments(obstacle: str, remedy: str) -> None:
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        if "expandable_segments:True" in os.environ.get(name, "").replace(" ", ""):
            raise UsageError(
                f"{name} has expandable_segments:True, which {obstacle} cannot work with; "
                f"take that out, or pass {remedy}"
            )
