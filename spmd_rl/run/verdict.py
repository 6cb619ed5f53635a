"""What a dry run says of its plan: a table of a step's phases, whether it fits, its time, and a better layout."""

import numpy as np

from spmd_rl.config import AlgorithmConfig, OnPolicyConfig
from spmd_rl.errors import UsageError
from spmd_rl.inputs.common import RunInputs
from spmd_rl.plan.advice import PlanRequest
from spmd_rl.plan.cards import choose_card
from spmd_rl.plan.fastest import TimedLayout, fastest_layout
from spmd_rl.plan.footprint import GIB
from spmd_rl.plan.hardware import device_type, rank_count, total_bytes
from spmd_rl.plan.links import describe_links
from spmd_rl.plan.memory import MemoryPlan, plan_memory
from spmd_rl.plan.residents import Phase
from spmd_rl.plan.timing import StepTime, estimate_step
from spmd_rl.system.terminal import duration, say, say_table

_FAR_SLOWER = 1.3  # a smaller difference is within the estimate's error
_TIMING_OPTIONS = ("gpus_per_node", "link_speed", "network_speed", "lengths", "expert_load")


def show_verdict(config: AlgorithmConfig, inputs: RunInputs, reserved: int = 0) -> None:
    """Print the plan for ranks with only `reserved` bytes in use. One that does not fit --plan's GPUs is refused."""
    if not config.trains_policy:
        for flag in config.plan.flags_set(*_TIMING_OPTIONS):
            raise UsageError(f"{flag} is for the time of a training step, and this program does not train")
    request = PlanRequest(inputs.model, inputs.workload, config, rank_count(config))
    row_tokens = float(np.mean(inputs.train.lengths))
    total = max(total_bytes(config) - reserved, 0)
    layout = _find_layout(request, row_tokens)
    device = device_type(config)
    try:
        flags = layout.flags if layout else None
        plan = plan_memory(inputs.model, inputs.workload, config, request.ranks, device, total, best_layout=flags)
    except UsageError as error:
        if not config.plan.is_set:  # the real run may well be on another
            say(f"memory    not on this machine: {error}")
            say("plan      for a job on other GPUs, pass --plan.gpus and --plan.card")
        say(f"verdict   does not fit into {total / GIB:.1f} GiB")
        _show_layout(layout)
        if config.plan.is_set:
            raise
        return

    say(f"memory    with {total / GIB:.1f} GiB: {plan.describe_choices()}")
    if not config.trains_policy:
        say("verdict   fits")
        return
    time = None
    if device == "cuda":
        time = estimate_step(request, plan, choose_card(config.plan), row_tokens)
    _show_phases(request, plan, time)
    say(f"verdict   fits; {plan.describe_peak()}")
    if time is None:
        say("time      is estimated for GPUs only; pass --plan.gpus")
        return
    _show_time(request, time)
    if layout is not None and time.total > _FAR_SLOWER * layout.seconds:
        _show_layout(layout)


def _show_phases(request: PlanRequest, plan: MemoryPlan, time: StepTime | None) -> None:
    phases: list[Phase] = ["train", "update"]
    if any(not spec.trains for spec in request.config.declare_models()):
        phases.insert(0, "run a frozen model")
    if request.workload.engine is not None:
        phases.insert(0, "generate")
    rows = [["phase", "models", "KV cache", "other", "all, GiB"]]
    for phase in phases:
        usage = plan.usage_by_phase[phase]
        other = usage.total - usage.models - usage.cache
        rows.append([phase, *(f"{size / GIB:.1f}" for size in (usage.models, usage.cache, other, usage.total))])
    if time is not None:
        seconds = {"generate": time.generate, "run a frozen model": time.frozen, "train": time.train}
        seconds["update"] = time.update
        rows[0].append("seconds")
        for row in rows[1:]:
            row.append(f"{seconds[row[0]]:.2f}")
    say_table(rows)


def _show_time(request: PlanRequest, time: StepTime) -> None:
    config = request.config
    gpus = f"{request.ranks} x {choose_card(config.plan).name}"
    run = duration(config.steps * time.total)
    say(f"time      on {gpus}: about {time.total:.3g} s a step, and {run} for {config.steps} steps")
    if isinstance(config, OnPolicyConfig):
        if not config.plan.lengths:
            say(f"assumed   every completion has all {config.rollout.max_new_tokens} tokens (--plan.lengths)")
        if config.rollout.max_lag:
            say("assumed   every step waits for its longest completion, which --rollout.max-lag spares it")
        say("assumed   one round of sampling, in which rewards and environments answer at once")
    if config.quant.format:
        say("assumed   the rounding for --quant.format takes no time")
    if request.ranks > 1:
        say(f"assumed   exchanges run at {describe_links(config.plan)}")
    say("assumed   the start, validations and saving take no time")


def _find_layout(request: PlanRequest, row_tokens: float) -> TimedLayout | None:
    """Return the fastest other layout, if the user has chosen none."""
    config = request.config
    parallel = config.parallel
    is_default = parallel.tp == parallel.pp == parallel.cp == parallel.ep == 1
    if not is_default or not config.trains_policy or device_type(config) != "cuda":
        return None
    return fastest_layout(request, total_bytes(config), choose_card(config.plan), row_tokens)


def _show_layout(layout: TimedLayout | None) -> None:
    if layout is not None:
        say(f"layout    use {layout.flags}, which fits and is among the fastest: about {layout.seconds:.3g} s a step")
