"""`--rehearse`: this process runs a few real steps as one rank of a larger job, and reports what they take."""

import contextlib
import functools
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import cast
from unittest.mock import patch

import psutil
import torch
import torch.distributed as dist

from spmd_rl.batch import Metrics
from spmd_rl.compat import mirrored_groups
from spmd_rl.config import AlgorithmConfig, DPOConfig, OnPolicyConfig, PPOConfig, with_horizon
from spmd_rl.errors import RunError, UsageError
from spmd_rl.inputs.common import RunInputs
from spmd_rl.monitor.resources import Resources
from spmd_rl.plan.footprint import COMMUNICATOR_BYTES, GIB, Footprint
from spmd_rl.plan.hardware import Memory, measure_memory, rank_count, total_bytes
from spmd_rl.plan.memory import plan_memory
from spmd_rl.plan.stages import fullest_stage
from spmd_rl.run.context import Run
from spmd_rl.run.loop import Learner, profiling
from spmd_rl.run.phase_meter import Ballast, PhaseMeter
from spmd_rl.run.rehearsal_report import Measurements, write_and_show
from spmd_rl.run.step_checks import as_plain_numbers
from spmd_rl.storage.run_folder import RunFolder
from spmd_rl.storage.settings import Settings
from spmd_rl.system import distributed, loopback
from spmd_rl.system.gc import freeze_live_objects
from spmd_rl.system.mirror import Ledger, MirroredMesh
from spmd_rl.system.terminal import noise_to, say, speaking


def check_rehearsable(config: AlgorithmConfig) -> None:
    """Refuse what one rank cannot play, before any input is read."""
    if isinstance(config, OnPolicyConfig) and config.rollout.max_lag:
        raise UsageError(
            "--rehearse cannot go with --rollout.max-lag, under which a step's samples depend on all engines; "
            "rehearse with --rollout.max-lag 0"
        )
    if torch.cuda.is_available() and total_bytes(config) > _card_bytes():
        raise UsageError(
            f"--plan.gpu-gib {config.plan.gpu_gib:g} is more than the {_card_bytes() / GIB:.1f} GiB of this GPU; "
            "a rehearsal can only hold itself to less"
        )


def rehearse[C: AlgorithmConfig](
    name: str, config: C, inputs: RunInputs, make_algorithm: Callable[[C, Run[C]], Learner]
) -> None:
    """Write rehearsal.json and a log into the run's folder. All that the steps themselves write is thrown away."""
    folder = RunFolder(config.output_dir)
    stage = _choose_stage(config, inputs)
    with contextlib.ExitStack() as stack:
        try:
            log = folder.log_file(0).with_name("rehearsal.log")
        except OSError as error:
            raise UsageError(f"--output-dir {folder.path}: {error}") from None
        mesh = stack.enter_context(_join_alone(config, stage))
        if not config.log.verbose:
            stack.enter_context(noise_to(log))
        say(f"rehearse  {config.plan.steps} steps as rank {mesh.rank} of {mesh.size}; no model is saved")

        beyond_the_card = Ballast(mesh.device)
        if mesh.device.type == "cuda":
            beyond_the_card.add(_card_bytes() - total_bytes(config))
        footprint = Footprint(inputs.model, inputs.workload, config, mesh.size, mesh.device.type)
        played = _played_options(config, stack.enter_context(tempfile.TemporaryDirectory()))
        run = _RehearsedRun(
            played,
            mesh,
            RunFolder(played.output_dir),
            resumed=None,
            clock=PhaseMeter(mesh),
            resources=Resources(mesh.device),
            trackers=[],
            settings=Settings({}, None, {}),
            engine_communicators=footprint.engine_communicators,
            beyond_the_card=beyond_the_card,
            communicators=Ballast(mesh.device),
        )
        measurements = _take_steps(make_algorithm(played, run), run, folder)
        write_and_show(name, config, inputs, mesh, measurements, folder)


@contextlib.contextmanager
def _join_alone(config: AlgorithmConfig, stage: int) -> Iterator[MirroredMesh]:
    """Be the first rank of a pipeline `stage` of the job. Every group made inside is mirrored."""
    parallel = config.parallel
    size = rank_count(config)
    rank = stage * size // parallel.pp
    ledger = Ledger()

    def make_mesh(device: torch.device) -> MirroredMesh:
        mirrored_groups.start_world(rank, size, ledger)
        host_group = cast(dist.ProcessGroup, dist.new_group())
        load = config.plan.expert_load
        return MirroredMesh(rank, size, parallel, device, host_group, ledger=ledger, expert_load=load)

    variables = {"RANK": str(rank), "WORLD_SIZE": str(size), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    with (
        patch.dict(os.environ, loopback.ENVIRONMENT | variables),
        mirrored_groups.applied(ledger),
        speaking(True),
        distributed.join(parallel, make_mesh) as mesh,
    ):
        yield cast(MirroredMesh, mesh)


@dataclass(frozen=True)
class _RehearsedRun[C: AlgorithmConfig](Run[C]):
    mesh: MirroredMesh
    clock: PhaseMeter
    engine_communicators: int  # in bytes
    beyond_the_card: Ballast  # what this GPU has more than --plan.gpu-gib
    communicators: Ballast

    @functools.cached_property
    def memory(self) -> Memory:
        """As in a real run, the trainer's communicators come before the measurement, and the engine's after it."""
        self.communicators.add(len(self.mesh.ledger.groups_used) * COMMUNICATOR_BYTES)
        memory = measure_memory(replace(self.mesh, rank=0, size=1))
        self.communicators.add(self.engine_communicators)
        free = min(memory.free, total_bytes(self.config))
        return replace(memory, free=free, in_use=memory.in_use - self.beyond_the_card.size)


def _card_bytes() -> int:
    _, total = torch.cuda.mem_get_info()
    return total


def _choose_stage(config: AlgorithmConfig, inputs: RunInputs) -> int:
    if config.plan.stage is not None or config.parallel.pp == 1:
        return config.plan.stage or 0
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ranks = rank_count(config)
    plan = plan_memory(inputs.model, inputs.workload, config, ranks, device, total_bytes(config))
    return fullest_stage(inputs.model, inputs.workload, config, ranks, device, plan)


def _played_options[C: AlgorithmConfig](config: C, scratch: str) -> C:
    """Return options under which the first steps are like any later one, and nothing judges their values."""
    changes: dict[str, object] = {"output_dir": scratch, "steps": max(config.steps, config.plan.steps)}
    if isinstance(config, OnPolicyConfig):
        changes["mismatch"] = replace(config.mismatch, stop=None, warn=None)
    if isinstance(config, PPOConfig):
        changes["critic"] = replace(config.critic, warmup_steps=0)
    if isinstance(config, DPOConfig):  # or its reference would read the pairs of the complete run
        changes["steps"] = config.plan.steps
    return replace(with_horizon(config), **changes)  # type: ignore[arg-type]


def _take_steps[C: AlgorithmConfig](algorithm: Learner, run: _RehearsedRun[C], folder: RunFolder) -> Measurements:
    meter = run.clock
    start_seconds = time.time() - psutil.Process().create_time()
    timed_steps = run.config.plan.steps - 1
    means = defaultdict[str, float](float)
    meter.take()
    for number in range(1, run.config.plan.steps + 1):
        is_profiled = run.config.profile and number == 2
        with profiling(folder.path / "trace-rehearsal.json.gz", is_profiled), speaking(False), meter.phase("step"):
            metrics = as_plain_numbers(algorithm.run_step(number))
        metrics |= meter.take()
        algorithm.on_step_finished()
        _check_updated(metrics)
        say(f"step {number}    {metrics['time/step']:.3g} s")
        if number == 1:
            start_seconds += metrics["time/step"]
            meter.traffic.clear()
            run.mesh.ledger.passes.clear()
            freeze_live_objects()
        else:
            for metric, value in metrics.items():
                means[metric] += value / timed_steps

    models = algorithm.models
    return Measurements(
        plan=models.plan,
        bytes_before_plan=run.memory.in_use,
        parameter_bytes={role: _weight_bytes(trainer.weights()) for role, trainer in models.trained.items()},
        start_seconds=start_seconds,
        metrics=dict(means),
        peaks={phase: peak - run.beyond_the_card.size for phase, peak in meter.peaks.items()},
        communicator_bytes=run.communicators.size,
        traffic=dict(meter.traffic),
        passes=run.mesh.ledger.passes,
    )


def _weight_bytes(weights: dict[str, torch.Tensor]) -> int:
    return sum(weight.nbytes for weight in weights.values())


def _check_updated(metrics: Metrics) -> None:
    """A skipped update would leave the optimizer's memory and time out of the report."""
    if any(value for name, value in metrics.items() if name.endswith("skipped_updates")):
        raise RunError("a gradient of the rehearsal is not finite, so its update was skipped; try --model.random-init")
