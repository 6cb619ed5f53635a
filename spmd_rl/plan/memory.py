"""The memory plan: what one rank keeps where, worked out from the models' shapes before anything is loaded."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from spmd_rl.config import AlgorithmConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.advice import PlanRequest, advise
from spmd_rl.plan.cache import cache_bounds, with_margin
from spmd_rl.plan.cards import CARDS
from spmd_rl.plan.footprint import FRAGMENTATION, GIB, Footprint, Workload
from spmd_rl.plan.layout import PREFILL_TOKENS
from spmd_rl.plan.memory_plan import MemoryPlan, Usage
from spmd_rl.plan.residents import OFFLOAD_OPTIMIZER, RECOMPUTE, RELEASE_GRADS, SLEEP, Phase, Residents, offload_saving

# Sizes of a micro-batch, in tokens.
_MOST_TOKENS = {"cuda": 16384, "cpu": 2048}  # a larger one is no faster
_COMFORTABLE_TOKENS = 8192  # on a GPU, a smaller one begins to wait for the host
FEWEST_TOKENS = 2048  # below this, recomputing is faster than cutting finer

_MICRO_BATCHES_PER_STAGE = 4  # with fewer, a pipeline idles
_ENOUGH_SEQUENCES = 32  # few samples reach a long limit, so a cache for this many that do is worth no offloading
_HOST_SHARE_FOR_A_COPY = 0.6  # the rest is for the libraries, rewards and episodes that start later, and for the writes

# Speeds of an H100.
_LINK_BYTES_PER_SECOND = CARDS["h100"].two_way_host_link
_FLOPS = 450e12  # in a forward pass


class _DoesNotFit(UsageError):
    """The device is too small. Its message is the arithmetic, to which advice is then added."""


def plan_memory(
    model: Pretrained,
    workload: Workload,
    config: AlgorithmConfig,
    ranks: int,
    device: str,
    free: int,
    host: float = math.inf,
    best_layout: str | None = None,
) -> MemoryPlan:
    """Take the cheapest memory savings that make the run fit into `free` bytes. Options that are set stand as they are.

    `host` is what a rank can have of its host's memory. A run that does not fit is refused, with advice, which
    prefers the flags of a `best_layout`.
    """
    if device != "cuda":
        host = math.inf

    def fits(request: PlanRequest) -> bool:
        return plan_if_it_fits(request, device, free, host) is not None

    _check_graphs(workload, config, device)
    request = PlanRequest(model, workload, config, ranks)
    try:
        plan = _plan(request, device, free, host)
    except _DoesNotFit as shortage:
        can_add_ranks = device == "cuda"  # more CPU ranks would share the same memory
        advice = advise(request, fits, can_add_ranks, best_layout)
        raise UsageError(f"{shortage}. {advice}") from None
    if SLEEP in plan.savings:
        _refuse_expandable_segments("the KV cache's sleep", "--memory.sleep False")
    return plan


def plan_if_it_fits(request: PlanRequest, device: str, free: int, host: float = math.inf) -> MemoryPlan | None:
    try:
        return _plan(request, device, free, host)
    except UsageError:
        return None


def _plan(request: PlanRequest, device: str, free: int, host: float) -> MemoryPlan:
    if request.config.trains_policy:
        return _Planner(request, device, free, host).plan()
    return _plan_generator_alone(request, device, free)


@dataclass(frozen=True)
class _Saving:
    """A memory saving that the planner may take."""

    name: str
    option: bool | None  # what the user has set. None leaves it to the planner
    is_needed: Callable[[], bool]  # given the savings that are taken so far


class _Planner:
    """Plans for a run that trains."""

    def __init__(self, request: PlanRequest, device: str, free: int, host: float) -> None:
        workload = request.workload
        config = request.config
        self._request = request
        self._workload = workload
        self._train = config.train
        self._device = device
        self._on_gpu = device == "cuda"
        self._free = free
        self._host = host
        self._policy = Footprint(request.model, workload, config, request.ranks, device)
        self._residents = Residents(self._policy, workload, config, request.ranks, device)
        self._cache = cache_bounds(request, self._policy, free, PREFILL_TOKENS[device])
        self._fewest_tokens = max(workload.largest_sample, config.train.micro_batch_tokens or FEWEST_TOKENS)
        self._comfortable_tokens = max(workload.largest_sample, config.train.micro_batch_tokens or _COMFORTABLE_TOKENS)
        self._savings = self._list_savings()
        self._taken = {saving.name for saving in self._savings if saving.option}

    def plan(self) -> MemoryPlan:
        """Return the first plan whose estimated peak fits: the fastest, or one that gives up more and more."""
        for saving in self._savings:
            if saving.option is None and self._host_has_room(saving.name) and saving.is_needed():
                self._taken.add(saving.name)
        self._check_room_on_host()
        self._check_room_to_update()

        plan = self._fastest_plan()
        if plan.peak_bytes > self._free:
            plan = self._smallest_plan()
        for name in self._open_savings():
            if plan.peak_bytes > self._free and self._host_has_room(name):
                self._taken.add(name)
                plan = self._smallest_plan()
        if plan.peak_bytes > self._free:
            raise self._shortage(_fullest(plan.usage_by_phase.values()))
        return plan

    # The savings, and when each is needed

    def _list_savings(self) -> list[_Saving]:
        """List them from the cheapest to the dearest."""
        options = self._request.memory_options
        can_sleep = self._on_gpu and self._cache.wanted > 0
        savings = [_Saving(SLEEP, options.sleep if can_sleep else False, self._cache_is_in_the_way)]
        for extra in self._workload.extra_models:
            if not extra.trains:
                savings.append(_Saving(offload_saving(extra.role), extra.offload, self._is_cramped))
        savings.append(_Saving(OFFLOAD_OPTIMIZER, options.offload_optimizer, self._optimizer_is_in_the_way))
        savings.append(_Saving(RELEASE_GRADS, options.release_grads, self._cache_is_short))
        return savings

    def _open_savings(self) -> list[str]:
        """Return the savings that are not taken, and that the options leave to the plan. A CPU gains by none."""
        if not self._on_gpu:
            return []
        return [saving.name for saving in self._savings if saving.option is None and saving.name not in self._taken]

    def _cache_is_in_the_way(self) -> bool:
        spare = self._spare(self._comfortable_tokens, bool(self._train.recompute))
        return self._policy.streamed > 0 or spare < self._cache.usual

    def _cache_is_short(self) -> bool:
        if SLEEP not in self._taken:
            return False
        room = self._room("generate")
        return with_margin(room) < self._cache.wanted or room < self._policy.streaming_buffers

    def _is_cramped(self) -> bool:
        """Whether the smallest pass or a modest cache lacks room, even with the savings that offload nothing."""
        if not self._on_gpu:
            return False
        may_recompute = self._train.recompute is not False
        if self._spare(self._fewest_tokens, may_recompute, SLEEP) < 0 or self._room("run a frozen model") < 0:
            return True
        modest_cache = max(self._cache.least, min(self._cache.wanted / 4, _ENOUGH_SEQUENCES * self._cache.least))
        return self._room("generate", RELEASE_GRADS) < modest_cache

    def _optimizer_is_in_the_way(self) -> bool:
        return self._is_cramped() or self._offloading_beats_recomputing()

    def _offloading_beats_recomputing(self) -> bool:
        """Whether offloading the optimizer spares a second forward pass, and takes less time in a step than that."""
        if not self._on_gpu or self._train.recompute is not None:
            return False
        spare_now = self._spare(self._fewest_tokens, False)
        spare_offloaded = self._spare(self._fewest_tokens, False, OFFLOAD_OPTIMIZER)
        if not spare_now < 0 <= spare_offloaded:
            return False
        transferred = self._request.config.updates_in_a_step * self._policy.optimizer_on_host
        tokens = self._tokens_of_a_rank() * self._workload.usual_share
        return transferred / _LINK_BYTES_PER_SECOND < 2 * self._policy.active_parameters * tokens / _FLOPS

    # The plans for the savings that are taken

    def _fastest_plan(self) -> MemoryPlan:
        if SLEEP in self._taken:
            room = with_margin(self._room("generate"))
        else:
            room = self._room_for_lasting_cache()
        kv_cache = self._cache.largest_within(room)
        cache_in_training = self._cache_in_training(kv_cache)

        recompute = self._train.recompute
        if recompute is None:
            smallest_pass = self._policy.micro_batch_bytes(self._fewest_tokens, recompute=False)
            recompute = self._room("train") - cache_in_training < smallest_pass
        keeps_fp8_weights = self._train.keep_fp8_weights
        if keeps_fp8_weights is None:
            spare = self._spare(self._comfortable_tokens, recompute) - cache_in_training
            keeps_fp8_weights = 0 < self._policy.fp8_weights * FRAGMENTATION <= spare
        self._policy.keeps_fp8_weights = keeps_fp8_weights
        keeps_logits = self._train.keep_logits
        if keeps_logits is None:
            keeps_logits = not recompute and self._has_room_for_logits(cache_in_training)
        self._policy.keeps_logits = keeps_logits
        return self._complete_plan(kv_cache, recompute)

    def _room_for_lasting_cache(self) -> float:
        """Return what a cache may take if it stays while the trainer works."""
        spare = self._spare(self._comfortable_tokens, bool(self._train.recompute))
        if self._on_gpu and self._cache.usual <= spare < self._cache.wanted:  # the trainer gets half of the surplus
            return (self._cache.usual + spare) / 2
        return max(spare, self._room("train") / 2)

    def _smallest_plan(self) -> MemoryPlan:
        """Recompute, keep no logits, and give the cache only what the smallest pass leaves, if the options allow."""
        recompute = self._train.recompute is not False
        self._policy.keeps_logits = bool(self._train.keep_logits)
        self._policy.keeps_fp8_weights = bool(self._train.keep_fp8_weights)
        room = with_margin(self._room("generate"))
        if SLEEP not in self._taken:
            spare = self._spare(self._fewest_tokens, recompute)
            room = min(room, spare, self._room("run a frozen model"), self._room("update"))
        return self._complete_plan(self._cache.largest_within(room), recompute)

    def _complete_plan(self, kv_cache: int, recompute: bool) -> MemoryPlan:
        """Add the largest micro-batch that there is room for, and the estimated peak."""
        tokens = self._most_useful_tokens()
        for model_pass in self._residents.passes:
            room = self._room(model_pass.phase) - self._cache_in_training(kv_cache)
            tokens = min(tokens, model_pass.tokens_within(room, recompute))
        tokens = self._train.micro_batch_tokens or max(self._workload.largest_sample, tokens // 256 * 256)

        savings = set(self._taken)
        if recompute:
            savings.add(RECOMPUTE)
        usage_by_phase = self._usage_by_phase(kv_cache, tokens, recompute)
        peak = _fullest(usage_by_phase.values()).total
        return MemoryPlan(
            kv_cache_bytes=kv_cache,
            micro_batch_tokens=tokens,
            savings=frozenset(savings),
            peak_bytes=int(peak),
            host_bytes=sum(self._residents.on_host(self._taken).values()),
            keeps_logits=self._policy.keeps_logits,
            keeps_fp8_weights=self._policy.keeps_fp8_weights,
            state_copy_bytes=self._state_copy_bytes(peak),
            fullest_micro_batch=self._largest_micro_batch(tokens),
            usage_by_phase=usage_by_phase,
        )

    def _state_copy_bytes(self, peak: float) -> int:
        """Return the size of a checkpoint's copy in the host's memory, or 0 if the host lacks room for one."""
        room = self._free - peak
        if self._on_gpu:
            room = self._host - sum(self._residents.on_host(self._taken).values())
        if self._residents.state_bytes > _HOST_SHARE_FOR_A_COPY * room:
            return 0
        return self._residents.state_bytes

    def _has_room_for_logits(self, kv_cache: int) -> bool:
        if not self._on_gpu or self._request.config.parallel.pp > 1 or not self._policy.logits_per_token:
            return False
        needed = self._comfortable_tokens * self._policy.logits_per_token * FRAGMENTATION
        return self._spare(self._comfortable_tokens, False) - kv_cache >= needed

    # Bytes

    def _room(self, phase: Phase, *more_savings: str) -> float:
        """Return the bytes that the models leave free in this phase."""
        in_use = self._residents.on_device(phase, {*self._taken, *more_savings})
        return self._free - self._policy.working_memory - sum(in_use.values())

    def _spare(self, tokens: int, recompute: bool, *more_savings: str) -> float:
        """Return the fewest bytes that any model's pass with such micro-batches leaves free."""
        return min(
            self._room(model_pass.phase, *more_savings) - model_pass.activation_bytes(tokens, recompute)
            for model_pass in self._residents.passes
        )

    def _cache_in_training(self, kv_cache: int) -> int:
        """Return the bytes of the cache that stay on the device while the trainer works."""
        return 0 if SLEEP in self._taken else kv_cache

    def _host_has_room(self, *more_savings: str) -> bool:
        return sum(self._residents.on_host({*self._taken, *more_savings}).values()) <= self._host

    def _usage_by_phase(self, kv_cache: int, micro_batch_tokens: int, recompute: bool) -> dict[Phase, Usage]:
        """Return what the fullest moment of each phase likely uses, without the margins that a plan leaves."""
        tokens = self._largest_micro_batch(micro_batch_tokens)
        cache = {"KV cache": self._cache_in_training(kv_cache)}
        moments = [self._usage("update", cache), self._usage("run a frozen model", cache)]
        for model_pass in self._residents.passes:
            activations = model_pass.activation_bytes(tokens, recompute) / FRAGMENTATION
            moments.append(self._usage(model_pass.phase, {**cache, f"activations of {tokens} tokens": activations}))
        moments.append(self._usage("generate", {"KV cache": kv_cache}))
        moments.append(self._usage("generate", {"streaming buffers": self._policy.streaming_buffers}))
        phases = dict.fromkeys(usage.phase for usage in moments)
        return {phase: _fullest(usage for usage in moments if usage.phase == phase) for phase in phases}

    def _usage(self, phase: Phase, beside_the_models: Mapping[str, float]) -> Usage:
        models = self._residents.on_device(phase, self._taken)
        parts = {**models, **beside_the_models, "working memory": self._policy.working_memory}
        return Usage(phase, parts, models=sum(models.values()))

    # Tokens

    def _tokens_of_a_rank(self) -> int:
        """Return the tokens that one data-parallel rank trains on in a step at its largest."""
        workload = self._workload
        ranks = self._request.ranks
        parallel = self._request.config.parallel
        if workload.engine is None:
            total = workload.samples * workload.longest
        else:
            total = workload.tokens * (ranks // workload.engine.tp)
        dp = ranks // (parallel.tp * parallel.cp * parallel.pp)
        return max(total // dp, workload.longest)

    def _most_useful_tokens(self) -> int:
        """Return the size beyond which a micro-batch is no faster."""
        parallel = self._request.config.parallel
        most = _MOST_TOKENS[self._device] * parallel.cp
        if parallel.pp == 1:
            return most
        filling_the_pipeline = self._tokens_of_a_rank() // (_MICRO_BATCHES_PER_STAGE * parallel.pp)
        return min(most, max(filling_the_pipeline, FEWEST_TOKENS))

    def _largest_micro_batch(self, budget: int) -> int:
        """Return the tokens that a micro-batch may really have under this budget, which cuts no sample."""
        tokens = min(budget, self._tokens_of_a_rank())
        group_tokens = self._workload.tokens // self._workload.prompts
        rollout = self._request.config.generator_options
        if rollout is not None and rollout.ignore_eos and group_tokens <= tokens:
            tokens -= tokens % group_tokens  # equal groups leave the rest of a micro-batch empty
        return max(tokens, self._workload.largest_sample)

    # Refusals

    def _check_room_on_host(self) -> None:
        if self._host_has_room():
            return
        flags = ["--memory.offload-optimizer"]
        flags += [extra.offload_flag for extra in self._workload.extra_models if extra.offload_flag]
        raise UsageError(
            f"{self._request.model.options.name} needs {self._describe_host(self._taken)}; "
            f"set {' or '.join(flags)} to False, or use a host with more"
        )

    def _check_room_to_update(self) -> None:
        """With every saving that is allowed, an update must leave a GPU the working memory of an empty pass."""
        if not self._on_gpu:
            return
        allowed = {name for name in self._open_savings() if self._host_has_room(name)}
        models = self._residents.on_device("update", self._taken | allowed)
        working_memory = self._policy.working_memory + self._policy.micro_batch_bytes(0, recompute=True)
        usage = Usage("update", {**models, "working memory": working_memory})
        if usage.total > self._free:
            raise self._shortage(usage)

    def _shortage(self, usage: Usage) -> _DoesNotFit:
        sizes = ", ".join(f"{name} {size / GIB:.1f}" for name, size in usage.parts.items() if size)
        message = (
            f"to {usage.phase}, {self._request.model.options.name} needs {usage.total / GIB:.1f} GiB on each rank "
            f"({sizes}), but {self._free / GIB:.1f} GiB are free"
        )
        beyond_the_host = {name for name in self._open_savings() if not self._host_has_room(name)}
        if beyond_the_host:
            message += f". Offloading would need {self._describe_host(self._taken | beyond_the_host)}"
        return _DoesNotFit(message)

    def _describe_host(self, savings: set[str]) -> str:
        parts = self._residents.on_host(savings)
        need = f"{sum(parts.values()) / GIB:.1f} GiB of the host's memory for each rank's {' and '.join(parts)}"
        return f"{need}, but {self._host / GIB:.1f} GiB are free"


def _fullest(moments: Iterable[Usage]) -> Usage:
    return max(moments, key=lambda usage: usage.total)


def _plan_generator_alone(request: PlanRequest, device: str, free: int) -> MemoryPlan:
    policy = Footprint(request.model, request.workload, request.config, request.ranks, device)
    cache = cache_bounds(request, policy, free, PREFILL_TOKENS[device])
    beside_the_cache = policy.streamed + policy.served_adapter + policy.streaming_buffers + policy.working_memory
    beside_the_cache += policy.int8_weights
    needed = beside_the_cache + cache.least
    if needed > free:
        raise _DoesNotFit(
            f"{request.model.options.name} needs {needed / GIB:.1f} GiB on each rank to generate, "
            f"but {free / GIB:.1f} GiB are free"
        )
    return MemoryPlan(cache.largest_within((free - beside_the_cache) / FRAGMENTATION), micro_batch_tokens=0)


def _check_graphs(workload: Workload, config: AlgorithmConfig, device: str) -> None:
    rollout = config.generator_options
    has_graphs = device == "cuda" and rollout is not None and rollout.cuda_graphs
    if has_graphs and workload.engine is not None and workload.engine.tp > 1:
        _refuse_expandable_segments("vLLM's all-reduce in a CUDA graph", "--rollout.no-cuda-graphs")


def _refuse_expandable_segments(obstacle: str, remedy: str) -> None:
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        if "expandable_segments:True" in os.environ.get(name, "").replace(" ", ""):
            raise UsageError(
                f"{name} has expandable_segments:True, which {obstacle} cannot work with; "
                f"take that out, or pass {remedy}"
            )
