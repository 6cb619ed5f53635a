"""The memory plan: what one rank keeps where, worked out from the model's shape before anything is loaded."""

import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass

from spmd_rl.config import MemoryConfig, OnPolicyConfig, RunConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.cache import cache_bounds, with_margin
from spmd_rl.plan.footprint import FRAGMENTATION, GIB, Footprint, Workload
from spmd_rl.plan.residents import (
    OFFLOAD_OPTIMIZER,
    RECOMPUTE,
    RELEASE_GRADS,
    SLEEP,
    Phase,
    held,
    hosted,
    offloading,
    residents,
)

PREFILL_TOKENS = {"cuda": 8192, "cpu": 2048}  # in one step of the engine
_MOST_TOKENS = {"cuda": 16384, "cpu": 2048}  # a larger micro-batch is no faster
_COMFORTABLE_TOKENS = 8192  # on a GPU, a smaller one begins to wait for the host
FEWEST_TOKENS = 2048  # below this, recomputing is faster than cutting finer
_MICRO_BATCHES_PER_STAGE = 4
_ENOUGH_SEQUENCES = 32  # few samples reach a long limit, so a cache for this many that do is worth no offloading
_LINK_BYTES, _FLOPS = 48e9, 450e12  # in a second on an H100: each way between it and its host, and in a forward pass


@dataclass(frozen=True)
class MemoryPlan:
    kv_cache_bytes: int
    micro_batch_tokens: int
    measures: frozenset[str] = frozenset()
    peak_bytes: int = 0  # estimated, in the fullest phase
    host_bytes: int = 0
    keeps_logits: bool = False

    @property
    def smaller_cache(self) -> str:
        """The remedy when the generator runs out of memory."""
        return f"lower --memory.kv-cache-gib from {self.kv_cache_bytes / GIB:.3g}"

    def describe(self, in_use: int = 0) -> str:
        """`in_use` is what the device held before."""
        taken = ", ".join(sorted(self.measures)) or "everything stays in place"
        cache = f"KV cache {self.kv_cache_bytes / GIB:.3g} GiB, " if self.kv_cache_bytes else ""
        peak = f"; estimated peak {(in_use + self.peak_bytes) / GIB:.3g} GiB" if self.peak_bytes else ""
        host = f", and {self.host_bytes / GIB:.3g} GiB on the host" if self.host_bytes else ""
        return f"{cache}micro-batch {self.micro_batch_tokens} tokens, {taken}{peak}{host}"


def plan_memory(
    model: Pretrained, workload: Workload, config: RunConfig, ranks: int, device: str, free: int, host: float = math.inf
) -> MemoryPlan:
    """Take the cheapest measures that make the run fit into `free` bytes. Options that are set stand as they are.

    `host` is what a rank can have of its host's memory.
    """
    return _Planner(model, workload, config, ranks, device, free, host if device == "cuda" else math.inf).plan()


class _Planner:
    def __init__(
        self, model: Pretrained, workload: Workload, config: RunConfig, ranks: int, device: str, free: int, host: float
    ) -> None:
        self._name, self._workload, self._config, self._ranks = model.options.name, workload, config, ranks
        self._device, self._free, self._host, on_gpu = device, free, host, device == "cuda"
        self._size, given = Footprint(model, workload, config, ranks, device), MemoryConfig(**asdict(config.memory))
        self._models = residents(self._size, workload, config, ranks, device)
        self._passes = [each.passes for each in self._models if each.passes]
        self._least_kv, self._wanted_kv = cache_bounds(model, self._size, workload, given, free)
        self._fewest = max(workload.largest_sample, config.train.micro_batch_tokens or FEWEST_TOKENS)
        self._comfortable = max(workload.largest_sample, config.train.micro_batch_tokens or _COMFORTABLE_TOKENS)
        # Each measure's option, and whether it is needed after those before it.
        self._measures: dict[str, tuple[bool | None, Callable[[], bool]]] = {
            SLEEP: (on_gpu and self._wanted_kv > 0 and given.sleep, self._cache_is_in_the_way),
            **{offloading(each.role): (each.offload, self._is_cramped) for each in workload.further if not each.trains},
            OFFLOAD_OPTIMIZER: (given.offload_optimizer, lambda: self._is_cramped() or self._link_beats_recomputing()),
            RELEASE_GRADS: (given.release_grads, self._cache_is_short),
        }
        self._taken = {measure for measure, (option, _) in self._measures.items() if option}

    def plan(self) -> MemoryPlan:
        size, workload, taken, train = self._size, self._workload, self._taken, self._config.train
        for measure, (option, is_needed) in self._measures.items():
            if option is None and self._host_has_room(measure) and is_needed():
                taken.add(measure)
        self._check_fit()
        if SLEEP in taken:
            _refuse_expandable_segments("the KV cache's sleep", "--memory.sleep False")
        _check_graphs(workload, self._config, self._device)

        awake = max(self._spare(self._comfortable, bool(train.recompute)), self._room("train") / 2)
        room = with_margin(self._room("generate")) if SLEEP in taken else awake
        kv_cache = max(self._least_kv, min(self._wanted_kv, int(room)))
        staying = 0 if SLEEP in taken else kv_cache
        if (recompute := train.recompute) is None:
            recompute = self._room("train") - staying < size.training(self._fewest, False)
        if (keeps_logits := train.keep_logits) is None:
            keeps_logits = not recompute and self._has_room_for_logits(staying)
        if keeps_logits:
            size.keep_logits()
        fitting = (own.tokens_within(self._room(x) - staying, recompute or x == "score") for x, own in self._passes)
        most = min(*fitting, _most_tokens(workload, self._config, self._ranks, self._device))
        tokens = train.micro_batch_tokens or max(workload.largest_sample, most // 256 * 256)

        measures, on_host = taken | {RECOMPUTE} if recompute else taken, sum(hosted(self._models, taken).values())
        peak = self._peak(kv_cache, tokens, recompute)
        return MemoryPlan(kv_cache, tokens, frozenset(measures), peak, on_host, keeps_logits)

    def _has_room_for_logits(self, kv_cache: int) -> bool:
        is_useful = self._device == "cuda" and self._config.parallel.pp == 1 and self._size.logits > 0
        needed = self._comfortable * self._size.logits * FRAGMENTATION
        return is_useful and self._spare(self._comfortable, False) - kv_cache >= needed

    def _peak(self, kv_cache: int, tokens: int, recompute: bool) -> int:
        """What is likely to be used, without the margins that the plan leaves."""
        workload, config = self._workload, self._config
        tokens, group = min(tokens, _own_tokens(workload, config, self._ranks)), workload.tokens // workload.prompts
        if isinstance(config, OnPolicyConfig) and config.rollout.ignore_eos and group <= tokens:
            tokens -= tokens % group  # equal groups leave the rest of a micro-batch empty
        passes = [
            self._room(x) - own.training(tokens, recompute or x == "score") / FRAGMENTATION for x, own in self._passes
        ]
        training = min(*passes, self._room("update")) - (0 if SLEEP in self._taken else kv_cache)
        return int(self._free - min(training, self._room("generate") - max(kv_cache, self._size.streaming)))

    def _room(self, phase: Phase, *also: str) -> float:
        return self._free - self._size.engine - sum(held(self._models, phase, {*self._taken, *also}).values())

    def _spare(self, tokens: int, recompute: bool, *also: str) -> float:
        """The least that a pass with such micro-batches leaves."""
        return min(self._room(x, *also) - own.training(tokens, recompute or x == "score") for x, own in self._passes)

    def _host_has_room(self, *also: str) -> bool:
        return sum(hosted(self._models, {*self._taken, *also}).values()) <= self._host

    def _cache_is_in_the_way(self) -> bool:
        spare = self._spare(self._comfortable, bool(self._config.train.recompute))
        return self._size.streamed > 0 or spare < self._wanted_kv

    def _cache_is_short(self) -> bool:
        room = self._room("generate")
        return SLEEP in self._taken and (with_margin(room) < self._wanted_kv or room < self._size.streaming)

    def _is_cramped(self) -> bool:
        to_generate = max(self._least_kv, min(self._wanted_kv / 4, _ENOUGH_SEQUENCES * self._least_kv))
        to_train = min(self._spare(self._fewest, self._config.train.recompute is not False, SLEEP), self._room("score"))
        return self._device == "cuda" and (to_train < 0 or self._room("generate", RELEASE_GRADS) < to_generate)

    def _link_beats_recomputing(self) -> bool:
        """Whether the optimizer's journeys in a step take less time than the second forward pass that they spare."""
        config, size = self._config, self._size
        spares = self._spare(self._fewest, False) < 0 <= self._spare(self._fewest, False, OFFLOAD_OPTIMIZER)
        journeys = config.updates_in_a_step * size.optimizer_on_host / _LINK_BYTES
        tokens = _own_tokens(self._workload, config, self._ranks) * self._workload.usual_share
        forward = 2 * size.active_parameters * tokens / _FLOPS
        return self._device == "cuda" and config.train.recompute is None and spares and journeys < forward

    def _check_fit(self) -> None:
        """With every measure that is allowed, for the smallest pass."""
        size, models = self._size, self._models
        allowed = {x for x, (option, _) in self._measures.items() if option is None and self._device == "cuda"}
        unhosted = {measure for measure in allowed - self._taken if not self._host_has_room(measure)}
        measures = self._taken | allowed - unhosted

        def on_host(measures: set[str]) -> str:
            parts = hosted(models, measures)
            need = f"{sum(parts.values()) / GIB:.1f} GiB of the host's memory for each rank's {' and '.join(parts)}"
            return f"{need}, but {self._host / GIB:.1f} GiB are free"

        if not self._host_has_room():
            raise UsageError(
                f"{self._name} needs {on_host(self._taken)}; set the --memory.offload options or --teacher.offload "
                "to False, or use a host with more"
            )
        needs: list[dict[str, float]] = [{**held(models, x, measures)} for x in ("update", "score", "generate")]
        needs[0] |= {"working memory": size.engine + size.training(0, True)} if self._device == "cuda" else {}
        needs[-1] |= {"streaming buffers": size.streaming} if size.streamed else {}
        for parts in (parts for parts in needs if sum(parts.values()) > self._free):
            remedy = (
                f"{'--lora.rank, ' * (not self._config.lora.rank)}more ranks, or a larger --parallel.tp, .pp or .ep"
            )
            remedy = "a larger --rollout.tp, or a layout that shares the weights" if parts is needs[-1] else remedy
            further = f". Offloading would need {on_host(self._taken | unhosted)}" if unhosted else ""
            raise UsageError(
                f"{self._name} needs {sum(parts.values()) / GIB:.1f} GiB on each rank "
                f"({', '.join(f'{what} {size / GIB:.1f}' for what, size in parts.items())}), "
                f"but {self._free / GIB:.1f} GiB are free; use {remedy}{further}"
            )


def plan_engine(
    model: Pretrained, workload: Workload, config: RunConfig, ranks: int, device: str, free: int
) -> MemoryPlan:
    """The plan for a generator with no trainer beside it."""
    size = Footprint(model, workload, config, ranks, device)
    _check_graphs(workload, config, device)
    least_kv, wanted_kv = cache_bounds(model, size, workload, MemoryConfig(**asdict(config.memory)), free)
    if (need := size.streamed + size.served_adapter + size.streaming + size.engine) + least_kv > free:
        raise UsageError(
            f"{model.options.name} needs {(need + least_kv) / GIB:.1f} GiB on each rank to generate, "
            f"but {free / GIB:.1f} GiB are free; use a larger --parallel.tp"
        )
    return MemoryPlan(max(least_kv, min(wanted_kv, int((free - need) / FRAGMENTATION))), 0)


def _own_tokens(workload: Workload, config: RunConfig, ranks: int) -> int:
    """A data-parallel rank's, in a step at its largest."""
    parallel, engine = config.parallel, workload.engine
    whole = workload.tokens * (ranks // engine.tp) if engine else workload.samples * workload.longest
    return max(whole // (ranks // (parallel.tp * parallel.cp * parallel.pp)), workload.longest)


def _most_tokens(workload: Workload, config: RunConfig, ranks: int, device: str) -> int:
    parallel = config.parallel
    most = _MOST_TOKENS[device] * parallel.cp
    if parallel.pp == 1:
        return most
    # A pipeline idles unless it has several micro-batches for each stage.
    share = _own_tokens(workload, config, ranks)
    return min(most, max(share // (_MICRO_BATCHES_PER_STAGE * parallel.pp), FEWEST_TOKENS))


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
