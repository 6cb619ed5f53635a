"""The one loop: the cadence of steps, validation, logging and saving. It knows no algorithm."""

import contextlib
import itertools
import time
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import psutil
import torch

from spmd_rl import distributed
from spmd_rl.batch import Metrics
from spmd_rl.config import RunConfig
from spmd_rl.folder import RunFolder
from spmd_rl.metrics.clock import Clock
from spmd_rl.metrics.progress import progress_line
from spmd_rl.metrics.resources import Resources
from spmd_rl.metrics.trackers import Tracker, trackers
from spmd_rl.terminal import noise_to, say


class Algorithm(Protocol):
    """All three methods are collective."""

    def step(self, number: int) -> Metrics:
        """Train on one batch. Steps count from 1."""

    def validate(self, steps_done: int) -> Metrics:
        """Metrics under val/, or none if there is nothing to validate on."""

    def save(self, folder: Path) -> None:
        """Write the model as a Hugging Face checkpoint."""


@dataclass(frozen=True)
class Run:
    """A started run: its ranks, its folder and its instruments."""

    config: RunConfig
    mesh: distributed.Mesh
    folder: RunFolder
    clock: Clock
    resources: Resources
    trackers: list[Tracker]

    def log_samples(self, step: int, samples: Iterable[dict[str, Any]]) -> None:
        if self.mesh.rank == 0:
            count = self.config.log.samples
            self.folder.add_samples(step, itertools.islice(samples, None if count < 0 else count))

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        if self.mesh.rank == 0:
            self.folder.add_metrics(step, metrics)
            for track in self.trackers:
                track(step, metrics)
            say(progress_line(step, self.config.steps, metrics))


@contextlib.contextmanager
def started(algorithm: str, config: RunConfig) -> Iterator[Run]:
    """Collective. Join the other ranks, open the run's folder, and keep the libraries off the terminal."""
    folder = RunFolder(config.output_dir)
    with contextlib.ExitStack() as stack:
        mesh = stack.enter_context(distributed.join(config.parallel.tp))
        mesh.barrier()  # every rank has checked the folder before any writes into it
        chosen = []
        if mesh.rank == 0:
            folder.start(algorithm, config)
            chosen = stack.enter_context(trackers(config, folder.path))  # on the terminal: wandb may ask for a key
        if not config.log.verbose:
            stack.enter_context(noise_to(folder.log_file(mesh.rank)))
        say(f"output    {folder.path}")
        try:
            yield Run(config, mesh, folder, Clock(mesh.device), stack.enter_context(Resources(mesh.device)), chosen)
        except Exception:
            if not config.log.verbose:
                traceback.print_exc()  # into the log, beside what the libraries had to say of it
            raise


def run_loop(algorithm: Algorithm, run: Run, validate_every: int) -> None:
    """Collective. Validate, train for the configured steps, and write the final model."""
    steps, clock = run.config.steps, run.clock
    total, phases = time.time() - psutil.Process().create_time(), clock.take()
    phases = {"inputs": total - sum(phases.values())} | phases
    parts = ", ".join(f"{name.removeprefix('time/')} {seconds:.0f} s" for name, seconds in phases.items())
    say(f"ready     after {total:.0f} s ({parts})")

    def validation(steps_done: int) -> Metrics:
        with clock.phase("val"):
            metrics = algorithm.validate(steps_done)
        seconds = clock.take()["time/val"]
        return metrics | {"time/val": seconds} if metrics else {}

    if metrics := validation(0):
        run.log_metrics(0, metrics)
    for step in range(1, steps + 1):
        run.resources.take()
        with _traced(run, run.config.profile and step == min(2, steps)), clock.phase("step"):
            metrics = algorithm.step(step)
        metrics |= clock.take() | run.resources.take()
        if step % validate_every == 0 or step == steps:
            metrics |= validation(step)
        run.log_metrics(step, metrics)

    with run.folder.final_model(run.mesh.rank == 0) as folder:
        algorithm.save(folder)
    run.mesh.barrier()
    say(f"saved     {run.folder.path / 'hf'}")


@contextlib.contextmanager
def _traced(run: Run, enabled: bool) -> Iterator[None]:
    if not enabled:
        yield
        return
    with torch.profiler.profile() as profile:
        yield
    profile.export_chrome_trace(str(run.folder.path / f"trace-rank{run.mesh.rank}.json.gz"))
