"""rehearsal.json and its summary on the terminal. They keep apart what was measured, assumed and estimated."""

import json
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from spmd_rl.batch import Metrics
from spmd_rl.config import AlgorithmConfig, DPOConfig, OnPolicyConfig
from spmd_rl.config.secrets import hide_secrets
from spmd_rl.errors import RunError
from spmd_rl.inputs.common import RunInputs
from spmd_rl.plan.footprint import GIB
from spmd_rl.plan.layout import describe_layout
from spmd_rl.plan.lengths import has_given_lengths
from spmd_rl.plan.links import count_nodes, describe_links, exchange_seconds
from spmd_rl.plan.memory import MemoryPlan
from spmd_rl.run.phase_meter import OTHER
from spmd_rl.storage.files import JsonObject, replace_file, stamp
from spmd_rl.storage.run_folder import RunFolder
from spmd_rl.system.distributed import Mesh
from spmd_rl.system.mirror import Traffic
from spmd_rl.system.terminal import duration, say, say_table

FORMAT_VERSION = 1
FILE = "rehearsal.json"
_FORWARD_SHARE = 1 / 3  # of a training step


@dataclass(frozen=True)
class Measurements:
    """What the played rank took. The timed steps are all but the first."""

    plan: MemoryPlan
    bytes_before_plan: int  # that were in use when it was made, and that its peak leaves out
    parameter_bytes: dict[str, int]  # of each model that trains, by its role
    start_seconds: float  # up to the end of the first step
    metrics: Metrics  # means of the timed steps
    peaks: dict[str, int]  # by phase, in bytes
    communicator_bytes: int  # the part of each peak that stands in for them
    traffic: dict[str, Traffic]  # by phase, of all timed steps
    passes: list[list[int]]  # the tokens of their micro-batches, in all timed steps


def write_and_show(
    algorithm: str, config: AlgorithmConfig, inputs: RunInputs, mesh: Mesh, taken: Measurements, folder: RunFolder
) -> None:
    measured = _describe_measurements(config, taken)
    device = torch.cuda.get_device_name(mesh.device) if mesh.device.type == "cuda" else "CPU"
    report = stamp(FORMAT_VERSION) | {
        "job": {
            "algorithm": algorithm,
            "model": hide_secrets(config.model.name),
            "gpus": mesh.size,
            "layout": describe_layout(config.parallel, mesh.size),
            "steps": config.steps,
        },
        "played": {"rank": mesh.rank, "stage": mesh.pp_rank, "device": device, "steps": config.plan.steps},
        "plan": {
            "peak_bytes": taken.bytes_before_plan + taken.plan.peak_bytes,
            "kv_cache_bytes": taken.plan.kv_cache_bytes,
            "micro_batch_tokens": taken.plan.micro_batch_tokens,
            "savings": sorted(taken.plan.savings),
        },
        "measured": measured,
        "assumed": {
            "gpus_per_node": config.plan.gpus_per_node,
            "link_speed": config.plan.link_speed,
            "network_speed": config.plan.network_speed,
            "communicator_bytes": taken.communicator_bytes,
            "notes": list(_list_assumptions(config, inputs, mesh, taken)),
        },
        "estimated": _estimate(config, inputs, mesh, taken, measured),
    }
    _show(report)
    try:
        replace_file(folder.path / FILE, json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise RunError(f"could not write {folder.path / FILE}: {error}") from None
    say(f"wrote     {folder.path / FILE}")


def _describe_measurements(config: AlgorithmConfig, taken: Measurements) -> JsonObject:
    timed_steps = config.plan.steps - 1
    seconds = {name.removeprefix("time/"): value for name, value in taken.metrics.items() if name.startswith("time/")}
    step_seconds = seconds.pop("step")
    seconds[OTHER] = max(step_seconds - sum(seconds.values()), 0.0)
    exchanges = []
    for phase, traffic in taken.traffic.items():
        for exchange, calls in traffic.calls.items():
            exchanges.append(
                {
                    "phase": phase,
                    "kind": exchange.kind,
                    "ranks": list(exchange.ranks),
                    "calls": calls / timed_steps,
                    "bytes": traffic.bytes[exchange] / timed_steps,
                }
            )
    return {
        "parameter_bytes": taken.parameter_bytes,
        "peak_bytes": max(taken.peaks.values()),
        "peak_bytes_by_phase": taken.peaks,
        "start_seconds": taken.start_seconds,
        "step_seconds": step_seconds,
        "seconds_by_phase": seconds,
        "trained_tokens": _count_trained_tokens(config, taken.metrics),
        "micro_batches": taken.passes,
        "exchanges": exchanges,
    }


def _count_trained_tokens(config: AlgorithmConfig, metrics: Metrics) -> float | None:
    """Count those of a step on all ranks. The played engine has the longest given length, however rare that is."""
    if not isinstance(config, OnPolicyConfig) or "completion/length" not in metrics:
        return metrics.get("tokens")
    if config.plan.lengths:
        return statistics.fmean(config.plan.lengths) * config.samples_per_step
    return metrics["completion/length"] * config.samples_per_step


def _estimate(
    config: AlgorithmConfig, inputs: RunInputs, mesh: Mesh, taken: Measurements, measured: JsonObject
) -> JsonObject:
    """Add to the measured step what a rank that is alone does not wait for."""
    by_exchange = []
    for exchange in measured["exchanges"]:
        by_exchange.append(
            exchange_seconds(exchange["kind"], exchange["ranks"], exchange["bytes"], exchange["calls"], config.plan)
        )
    # In each pass, a stage idles while the pipeline fills and drains.
    micro_batches = sum(len(sizes) for sizes in taken.passes)
    idle_turns = len(taken.passes) * (config.parallel.pp - 1) / config.parallel.vpp
    model_phases = {"train", *(spec.role for spec in config.declare_models())}
    if isinstance(config, OnPolicyConfig) and not config.reward.model:
        model_phases.discard("reward")
    busy = sum(seconds for phase, seconds in measured["seconds_by_phase"].items() if phase in model_phases)
    idle = busy * idle_turns / max(micro_batches, 1)

    step = measured["step_seconds"] + sum(by_exchange) + idle
    reference = _count_unplayed_reference_steps(config, inputs) * step * _FORWARD_SHARE
    speed = None
    if measured["trained_tokens"] is not None:
        speed = measured["trained_tokens"] / step / mesh.size
    return {
        "seconds_by_exchange": by_exchange,
        "nodes_by_exchange": [count_nodes(exchange["ranks"], config.plan) for exchange in measured["exchanges"]],
        "pipeline_idle_seconds": idle,
        "step_seconds": step,
        "run_seconds": taken.start_seconds + reference + (config.steps - 1) * step,
        "tokens_per_second_per_gpu": speed,
    }


def _count_unplayed_reference_steps(config: AlgorithmConfig, inputs: RunInputs) -> int:
    """DPO's reference reads each of the run's pairs once, and in a rehearsal only those of the played steps."""
    if not isinstance(config, DPOConfig):
        return 0
    steps_in_an_epoch = math.ceil(len(inputs.train) / config.train.batch_size)
    return max(min(config.steps, steps_in_an_epoch) - config.plan.steps, 0)


def _list_assumptions(config: AlgorithmConfig, inputs: RunInputs, mesh: Mesh, taken: Measurements) -> Iterator[str]:
    yield "the other ranks have as much work as this one, and none waits for another"
    yield f"exchanges run at {describe_links(config.plan)}, and overlap no other work"
    if mesh.device.type == "cuda":
        yield f"communicators take {taken.communicator_bytes / GIB:.3g} GiB, which every peak includes"
        yield f"each rank's host has room for the {taken.plan.host_bytes / GIB:.3g} GiB that the plan offloads"
    else:
        yield "the ranks are CPUs like this one: a peak is the process's memory, and the times say nothing of a GPU"
    if config.parallel.ep > 1:
        load = min(config.plan.expert_load, config.parallel.ep)
        yield f"in training, this rank's experts get up to {load:g} times their share (--plan.expert-load)"
    if config.parallel.pp > 1:
        yield f"no pipeline stage is fuller or slower than stage {mesh.pp_rank} (--plan.stage)"
    if isinstance(config, OnPolicyConfig):
        yield "every sample has an advantage and is trained, after one round of sampling"
        if not has_given_lengths(config, inputs.workload.engine):
            yield "completions are as long as those that this rank's weights have sampled"
        elif config.plan.lengths:
            yield "completions have the lengths of --plan.lengths"
        else:
            yield f"every completion has all {config.rollout.max_new_tokens} tokens (--plan.lengths)"
        if config.parallel.pp > 1:
            yield "the generator has random weights, and streaming takes the buffers and bytes that the plan expects"
    if _count_unplayed_reference_steps(config, inputs):
        yield "the reference reads the remaining pairs once, three times as fast as they are trained"
    yield "validations, checkpoints and the final model take no time and no further memory"


def _abbreviate(ranks: list[int]) -> str:
    if len(ranks) > 4:
        return f"{len(ranks)} from {ranks[0]} to {ranks[-1]}"
    return ", ".join(map(str, ranks))


def _show(report: JsonObject) -> None:
    measured = report["measured"]
    estimated = report["estimated"]
    parameters = sum(measured["parameter_bytes"].values())
    say(
        f"measured  on {report['played']['device']}: parameters {parameters / GIB:.3g} GiB, "
        f"peak {measured['peak_bytes'] / GIB:.3g} GiB, a step {measured['step_seconds']:.3g} s"
    )
    rows = [["phase", "peak, GiB", "s a step"]]
    for phase, peak in measured["peak_bytes_by_phase"].items():
        seconds = measured["seconds_by_phase"].get(phase)
        rows.append([phase, f"{peak / GIB:.2f}", "" if seconds is None else f"{seconds:.2f}"])
    say_table(rows)

    rows = [["exchange", "ranks", "nodes", "calls", "MB a step", "estimated s"]]
    for index, exchange in enumerate(measured["exchanges"]):
        rows.append(
            [
                f"{exchange['phase']}: {exchange['kind']}",
                _abbreviate(exchange["ranks"]),
                str(estimated["nodes_by_exchange"][index]),
                f"{exchange['calls']:.0f}",
                f"{exchange['bytes'] / 1e6:.1f}",
                f"{estimated['seconds_by_exchange'][index]:.3f}",
            ]
        )
    if measured["exchanges"]:
        say_table(rows)
    for assumption in report["assumed"]["notes"]:
        say(f"assumed   {assumption}")
    line = f"estimated a step {estimated['step_seconds']:.3g} s, "
    line += f"and {report['job']['steps']} steps {duration(estimated['run_seconds'])}"
    if estimated["tokens_per_second_per_gpu"] is not None:
        line += f"; {estimated['tokens_per_second_per_gpu']:,.0f} trained tokens a second for each GPU"
    say(line)
