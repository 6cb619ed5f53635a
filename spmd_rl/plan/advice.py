"""Advice for a run that does not fit: changes of its flags with which the planner has found it to fit."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace

from spmd_rl.config import AlgorithmConfig, LoraConfig, MemoryConfig, OnPolicyConfig, ParallelConfig, TrainConfig
from spmd_rl.config.models import REFERENCE
from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.targets import choose_adapter
from spmd_rl.plan.footprint import Workload
from spmd_rl.plan.layout import check_layout, engine_layout, layout_of_extra_model

_MOST_GROWTH = 16  # of a layout's sizes
_MOST_EP_GROWTH = 64
_MOST_TP = 8  # the GPUs of a usual node
_MOST_GPUS = 1024
_LORA = LoraConfig(rank=32)
_SHORTEST_LIMIT = 256  # in tokens
_PLAN_OPTIONS = {  # those that override the plan, by their section
    "memory": ("kv_cache_gib", "sleep", "release_grads", "offload_optimizer"),
    "train": ("micro_batch_tokens", "recompute", "keep_logits", "keep_fp8_weights"),
    "rollout": ("tp",),
}


@dataclass(frozen=True)
class PlanRequest:
    """All that a memory plan depends on, besides the machine."""

    model: Pretrained
    workload: Workload
    config: AlgorithmConfig
    ranks: int

    @property
    def memory_options(self) -> MemoryConfig:
        """The --memory options. Those of the generator are unset in a run that has none."""
        return MemoryConfig(**asdict(self.config.memory))


@dataclass(frozen=True)
class _Change:
    description: str  # as the user would ask for it
    request: PlanRequest  # with the change made


def advise(
    request: PlanRequest, fits: Callable[[PlanRequest], bool], can_add_ranks: bool, best_layout: str | None = None
) -> str:
    """Return a sentence with the smallest change of each kind that makes the run fit.

    The flags of a `best_layout` for the same ranks come before any other layout.
    """
    best = (change for change in _change_layout(request, request.ranks) if change.description == best_layout)
    layouts = itertools.chain(best, _change_layouts(request, can_add_ranks))
    cures = []
    for changes in (_drop_overrides(request), layouts, _add_adapter(request), _shorten_samples(request)):
        for change in changes:
            if _is_allowed(change.request, request) and fits(change.request):
                cures.append(change.description)
                break
    if not cures:
        return "No other layout fits either; use a smaller model, or devices with more memory"
    return f"It fits with {'; or with '.join(cures)}"


def other_layouts(request: PlanRequest) -> Iterator[tuple[str, PlanRequest]]:
    """Yield the flags and the request for each allowed layout of the same ranks, those that split the least first."""
    for change in _change_layout(request, request.ranks):
        if change.description and _is_allowed(change.request, request):
            yield change.description, change.request


def _is_allowed(request: PlanRequest, before: PlanRequest) -> bool:
    """Tell whether the changed run would pass the checks of its options and its inputs, which come before the plan."""
    workload = request.workload
    if workload.limits.check_layout is not None:
        try:
            workload.limits.check_layout(request.config.parallel, workload.engine)
        except UsageError:
            return False
    return set(request.config.problems()) <= set(before.config.problems())


def _with_option(request: PlanRequest, section: str, name: str, value: object) -> PlanRequest:
    changed = replace(getattr(request.config, section), **{name: value})
    return replace(request, config=replace(request.config, **{section: changed}))


@dataclass(frozen=True)
class _SetOption:
    """An option that the user has set, and that the plan would otherwise choose."""

    section: str
    name: str
    default: object = None

    def drop(self, request: PlanRequest) -> _Change:
        changed = _with_option(request, self.section, self.name, self.default)
        if self.section == "rollout":  # which decides the generator's layout
            changed = _with_layout(changed, changed.config.parallel, changed.ranks)
        return _Change(f"--{self.section}.{self.name.replace('_', '-')} {self.default}", changed)


@dataclass(frozen=True)
class _KeptOnDevice:
    """A frozen model that the user has forbidden to offload."""

    role: str
    flag: str

    def drop(self, request: PlanRequest) -> _Change:
        extra_models = []
        for extra in request.workload.extra_models:
            extra_models.append(replace(extra, offload=True) if extra.role == self.role else extra)
        workload = replace(request.workload, extra_models=tuple(extra_models))
        return _Change(f"{self.flag} True", replace(request, workload=workload))


def _drop_overrides(request: PlanRequest) -> Iterator[_Change]:
    """Leave to the plan what the options have fixed: one thing, then two, and so on."""
    overrides = _find_overrides(request)
    for count in range(1, len(overrides) + 1):
        for dropped in itertools.combinations(overrides, count):
            yield from _drop_all(request, dropped)


def _drop_all(request: PlanRequest, overrides: Iterable[_SetOption | _KeptOnDevice]) -> Iterator[_Change]:
    """Yield the one change that drops these overrides, unless the models cannot have its layout."""
    flags = []
    for override in overrides:
        try:
            change = override.drop(request)
        except UsageError:
            return
        flags.append(change.description)
        request = change.request
    yield _Change(" ".join(flags), request)


def _find_overrides(request: PlanRequest) -> list[_SetOption | _KeptOnDevice]:
    overrides: list[_SetOption | _KeptOnDevice] = []
    for section, names in _PLAN_OPTIONS.items():
        options = getattr(request.config, section, None)
        overrides += [_SetOption(section, name) for name in names if getattr(options, name, None) is not None]
    if request.config.train.logprob_chunk_tokens > TrainConfig.logprob_chunk_tokens:
        overrides.append(_SetOption("train", "logprob_chunk_tokens", TrainConfig.logprob_chunk_tokens))
    rollout = request.config.generator_options
    if request.config.trains_policy and rollout is not None and rollout.weights == "streamed":
        overrides.append(_SetOption("rollout", "weights", "auto"))
    for extra in request.workload.extra_models:
        if extra.offload is False and extra.offload_flag is not None:
            overrides.append(_KeptOnDevice(extra.role, extra.offload_flag))
    return overrides


def _change_layouts(request: PlanRequest, can_add_ranks: bool) -> Iterator[_Change]:
    """Yield the layouts on ever more ranks: each number with the options as they are, and then without overrides."""
    overrides = _find_overrides(request)
    without_overrides = list(_drop_all(request, overrides)) if overrides else []
    most_ranks = max(_MOST_GPUS, request.ranks) if can_add_ranks else request.ranks
    ranks = request.ranks
    while ranks <= most_ranks:
        yield from _change_layout(request, ranks)
        for dropped in without_overrides:
            for change in _change_layout(dropped.request, ranks):
                if change.description:
                    yield _Change(f"{change.description} {dropped.description}", change.request)
        ranks *= 2


def _change_layout(request: PlanRequest, ranks: int) -> Iterator[_Change]:
    """Yield the layouts that these ranks and the run's models allow, those that split the least first."""
    for parallel in _wider_layouts(request, ranks):
        try:
            changed = _with_layout(request, parallel, ranks)
        except UsageError:
            continue
        flags = _layout_flags(parallel, request.config.parallel)
        if ranks == request.ranks:
            yield _Change(flags, changed)
        elif flags:
            yield _Change(f"{ranks} GPUs and {flags}", changed)
        else:
            yield _Change(f"{ranks} GPUs", changed)


def _layout_flags(wanted: ParallelConfig, current: ParallelConfig) -> str:
    flags = []
    for name in ("tp", "pp", "cp", "ep"):
        if getattr(wanted, name) != getattr(current, name):
            flags.append(f"--parallel.{name} {getattr(wanted, name)}")
    return " ".join(flags)


def _multiples(size: int, ranks: int, most: int) -> list[int]:
    """Return `size`, and those of its multiples up to `most` that divide the ranks."""
    return [size, *(multiple for multiple in range(2 * size, most + 1, size) if ranks % multiple == 0)]


def _wider_layouts(request: PlanRequest, ranks: int) -> list[ParallelConfig]:
    current = request.config.parallel
    tps = _multiples(current.tp, ranks, _MOST_TP)
    pps = [current.pp]
    cps = [current.cp]
    eps = [current.ep]
    if request.config.trains_policy:  # a generator alone has only TP
        cps = _multiples(current.cp, ranks, current.cp * _MOST_GROWTH)
        if current.vpp == 1 and not current.stage_layers:
            pps = _multiples(current.pp, ranks, current.pp * _MOST_GROWTH)
        if request.model.experts or any(extra.model.experts for extra in request.workload.extra_models):
            eps = _multiples(current.ep, ranks, current.ep * _MOST_EP_GROWTH)
    layouts = [replace(current, tp=tp, pp=pp, cp=cp, ep=ep) for tp, pp, cp, ep in itertools.product(tps, pps, cps, eps)]
    # Of two that split as much, the one without a pipeline shares its weights with the generator.
    return sorted(layouts, key=lambda layout: (layout.tp * layout.pp * layout.cp, layout.pp, layout.cp, layout.ep))


def _with_layout(request: PlanRequest, parallel: ParallelConfig, ranks: int) -> PlanRequest:
    """Return the request in another layout, or raise `UsageError` for one that its models cannot have."""
    workload = request.workload
    check_layout(request.model, parallel, ranks, *(extra.model for extra in workload.extra_models))
    extra_models = []
    for extra in workload.extra_models:
        extra_models.append(replace(extra, parallel=layout_of_extra_model(extra.role, parallel)))
    workload = replace(workload, extra_models=tuple(extra_models))

    rollout = request.config.generator_options
    if workload.engine is not None and rollout is not None:
        engine = engine_layout(request.model, parallel, rollout, ranks)
        growth = (request.ranks // workload.engine.tp) / (ranks // engine.tp)  # of one engine's share of a step
        samples = math.ceil(workload.samples * growth)
        prompts = math.ceil(workload.prompts * growth)
        workload = replace(workload, engine=engine, samples=samples, prompts=prompts)
    return replace(request, workload=workload, config=replace(request.config, parallel=parallel), ranks=ranks)


def _add_adapter(request: PlanRequest) -> Iterator[_Change]:
    if not request.config.trains_policy or request.model.adapter is not None or request.config.quant.format:
        return
    model = replace(request.model, adapter=choose_adapter(request.model, _LORA, None))
    # The policy's frozen base then serves as the reference.
    extra_models = tuple(extra for extra in request.workload.extra_models if extra.role != REFERENCE)
    workload = replace(request.workload, extra_models=extra_models)
    yield _Change(f"--lora.rank {_LORA.rank}", replace(request, model=model, workload=workload))


def _shorten_samples(request: PlanRequest) -> Iterator[_Change]:
    workload = request.workload
    limits = workload.limits
    for tokens in _smaller_limits(workload.episode_tokens):
        if tokens >= workload.longest:
            shorter = replace(workload, episode_tokens=tokens)
            yield _Change(f"--env.max-tokens {tokens}", replace(request, workload=shorter))
    for tokens in _smaller_limits(workload.new_tokens):
        flags = f"--rollout.max-new-tokens {tokens}"
        if limits.prompts_may_grow:
            flags += f" --data.max-prompt-tokens {workload.prompt_tokens}"
        changed = replace(request, workload=replace(workload, new_tokens=tokens))
        if isinstance(request.config, OnPolicyConfig):
            changed = _with_option(changed, "rollout", "max_new_tokens", tokens)
        yield _Change(flags, changed)
    prompt_flag = "--data.max-tokens" if workload.engine is None else "--data.max-prompt-tokens"
    for tokens in _smaller_limits(workload.prompt_tokens // limits.sequences_in_a_row):
        if tokens >= limits.least_row_limit:
            shorter = replace(workload, prompt_tokens=tokens * limits.sequences_in_a_row)
            yield _Change(f"{prompt_flag} {tokens}, which drops longer rows", replace(request, workload=shorter))


def _smaller_limits(tokens: int) -> list[int]:
    """Return the powers of two below `tokens` that are still of use, the largest first."""
    powers = (2**exponent for exponent in reversed(range(tokens.bit_length())))
    return [power for power in powers if _SHORTEST_LIMIT <= power < tokens]
