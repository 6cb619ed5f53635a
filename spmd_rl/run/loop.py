"""The one loop: the cadence of steps, validation, logging, saving and stopping. It knows no algorithm."""

import contextlib
import difflib
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import psutil
import torch

from spmd_rl.batch import Metrics
from spmd_rl.errors import RunError
from spmd_rl.run.context import Run
from spmd_rl.storage.checkpoints import is_better
from spmd_rl.storage.run_folder import strict
from spmd_rl.system.gc import keep_survivors
from spmd_rl.system.stopping import Stop
from spmd_rl.system.terminal import say

if TYPE_CHECKING:
    from spmd_rl.trainer.megatron import Trainer


class Learner(Protocol):
    """What the loop needs of an algorithm."""

    inputs: Any
    trainer: "Trainer"

    def step(self, number: int) -> Metrics: ...
    def validate(self, steps_done: int) -> Metrics: ...
    def write_state(self, folder: Path) -> None: ...


def run_loop(algorithm: Learner, run: Run, stop: Stop) -> None:
    """Collective. Train up to the configured step and write the final model, or save and return when told to stop."""
    steps, clock = run.config.steps, run.clock
    step = saved = start = run.resumed.step if run.resumed else 0
    total, phases = time.time() - psutil.Process().create_time(), clock.take()
    phases = {"inputs": total - sum(phases.values())} | phases
    parts = ", ".join(f"{name.removeprefix('time/')} {seconds:.0f} s" for name, seconds in phases.items())
    say(f"ready     after {total:.0f} s ({parts})")

    def validation(steps_done: int) -> Metrics:
        with clock.phase("val"):
            metrics = algorithm.validate(steps_done)
        seconds = clock.take()["time/val"]
        return metrics | {"time/val": seconds} if metrics else {}

    metrics = {} if step else validation(0)
    if metrics:
        run.log_metrics(0, metrics)
        _check_best_metric(run, metrics, validated=True)
    with stop.on_sigterm():
        while step < steps:
            if reason := next(filter(None, run.mesh.gather_objects(stop.reason())), None):
                if saved < step and _save(algorithm, run, step, metrics):
                    saved = step
                say(f"stopped   on {reason} after step {step}; the same command goes on from step {saved + 1}")
                return
            step += 1
            with stop.timing("step"):
                run.resources.take()
                with _traced(run, run.config.profile and step == min(2, steps)), clock.phase("step"):
                    metrics = algorithm.step(step)
                metrics |= clock.take() | run.resources.take()
                if step % run.config.val.every == 0 or step == steps:
                    metrics |= validation(step)
            if count := metrics.get("skipped_updates"):
                say(f"warning: skipped {count:.0f} update(s) whose gradient was not finite")
            run.log_metrics(step, metrics)
            _check_best_metric(run, metrics, validated=False)
            if step == start + 1:  # it left the compiler's objects, which take a collection 0.15 s to walk
                keep_survivors()
            if step % run.config.checkpoint.every == 0 or step == steps or _is_best_validation(run, metrics):
                with stop.timing("save"):
                    saved = step if _save(algorithm, run, step, metrics) else saved
        _write_final_model(algorithm, run)


def _save(algorithm: Learner, run: Run, step: int, metrics: Metrics) -> bool:
    """Collective. Whether the options allowed for a checkpoint."""
    mesh, checkpoints = run.mesh, run.folder.checkpoints
    if not run.config.checkpoint.keep:
        return False
    with _writing(run, f"the checkpoint of step {step}"):
        checkpoint = mesh.from_first(lambda: checkpoints.begin(step, strict(metrics), mesh.size, run.free_bytes))
        algorithm.write_state(checkpoint.state)
        if mesh.rank == 0:
            algorithm.inputs.write_model_files(checkpoint.model_files)
            run.folder.flush()
            checkpoints.commit(checkpoint, run.config.checkpoint)
    mesh.barrier()
    return True


def _write_final_model(algorithm: Learner, run: Run) -> None:
    with _writing(run, "the final model"):
        folder = run.mesh.from_first(run.folder.begin_model)
        algorithm.trainer.save_hf(folder)
        if run.mesh.rank == 0:
            algorithm.inputs.write_model_files(folder)
            run.folder.commit_model(folder, run.config.steps)
    run.mesh.barrier()
    say(f"saved     {run.folder.path / 'hf'}")


@contextlib.contextmanager
def _writing(run: Run, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        free, newest = shutil.disk_usage(run.folder.path).free, run.folder.checkpoints.newest()
        run.folder.checkpoints.remove_partial()
        left = f"The checkpoint of step {newest.step} is whole, and the same command resumes from it" if newest else ""
        raise RunError(
            f"could not write {what} into {run.folder.path}, which has {free / 2**30:.1f} GiB free: {error}. {left}"
        ) from error


def _is_best_validation(run: Run, metrics: Metrics) -> bool:
    """Collective. A new best validation is saved off the cadence too."""
    config = run.config.checkpoint
    if config.best not in metrics or not config.best.startswith("val/"):
        return False
    return run.mesh.from_first(lambda: is_better(strict(metrics), run.folder.checkpoints.best(config), config))


def _check_best_metric(run: Run, metrics: Metrics, validated: bool) -> None:
    """At the first line that must have it."""
    name = run.config.checkpoint.best
    if name is not None and name.startswith("val/") == validated and name not in metrics:
        (nearest,) = difflib.get_close_matches(name, metrics, n=1, cutoff=0)
        raise RunError(f"--checkpoint.best {name} is not a metric of this run; the nearest is {nearest}")


@contextlib.contextmanager
def _traced(run: Run, enabled: bool) -> Iterator[None]:
    if not enabled:
        yield
        return
    with torch.profiler.profile() as profile:
        yield
    profile.export_chrome_trace(str(run.folder.path / f"trace-rank{run.mesh.rank}.json.gz"))
