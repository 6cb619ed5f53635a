"""A started run: its ranks, its folder and its instruments."""

import contextlib
import functools
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from spmd_rl.batch import Metrics
from spmd_rl.config import RunConfig
from spmd_rl.config.secrets import hide_secrets
from spmd_rl.errors import RunError, SharedError, UsageError, is_lost_peer
from spmd_rl.monitor.clock import Clock
from spmd_rl.monitor.html import write_report
from spmd_rl.monitor.progress import progress_line
from spmd_rl.monitor.resources import Resources
from spmd_rl.monitor.trackers import Tracker, trackers
from spmd_rl.plan.hardware import Memory, measure_memory
from spmd_rl.storage import hub
from spmd_rl.storage.checkpoints import Checkpoint, newest_good
from spmd_rl.storage.resuming import Finished, Job, Start, plan_start, set_back_to_start
from spmd_rl.storage.run_folder import FAILURE, METRICS, RunFolder
from spmd_rl.storage.settings import Settings
from spmd_rl.system import distributed
from spmd_rl.system.cluster_check import check_cluster, check_same_inputs
from spmd_rl.system.terminal import noise_to, say
from spmd_rl.system.watchdog import watching_ranks

_SAME_MEMORY = 0.98  # with this share of its earlier memory, a resumed run's plan still fits


@dataclass(frozen=True)
class Run[C: RunConfig]:
    config: C  # with its steps counted, and the ends of its warm-up and its decay fixed
    mesh: distributed.Mesh
    folder: RunFolder
    resumed: Checkpoint | None
    clock: Clock
    resources: Resources
    trackers: list[Tracker]
    settings: Settings

    @property
    def saved_state(self) -> Path | None:
        """The folder that `write_state` filled, in the checkpoint that this run resumes."""
        if self.resumed is None:
            return None
        return self.resumed.state

    @functools.cached_property
    def memory(self) -> Memory:
        """The memory that every rank plans for. Collective the first time.

        A resumed run keeps its earlier figure while that still holds. So it has the same plan, and rounds the same way.
        """
        memory = measure_memory(self.mesh)
        resumed = self.resumed
        if resumed is not None and resumed.ranks == self.mesh.size and memory.free >= _SAME_MEMORY * resumed.free_bytes:
            return replace(memory, free=resumed.free_bytes)
        return memory

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        if self.mesh.rank == 0:
            self.folder.append(METRICS, step, [metrics])
            say(progress_line(step, self.config.steps, metrics))
            for track in self.trackers:
                track(step, metrics)


@contextlib.contextmanager
def start_run[C: RunConfig](config: C, job: Job) -> Iterator[Run[C] | Finished]:
    """Collective. Join the other ranks, take the run's folder, and keep the libraries off the terminal."""
    folder = RunFolder(config.output_dir)
    with contextlib.ExitStack() as stack:
        mesh = stack.enter_context(distributed.join(config.parallel))
        mesh.barrier()  # every rank has checked the folder before any writes into it
        check_cluster(mesh)
        check_same_inputs(mesh, job.fingerprints_of_rows, lambda: job.identity.across_nodes())
        _on_first_rank(mesh, folder, lambda: stack.enter_context(folder.lock()))
        _check_shared(folder, mesh)
        start = _take_folder(job, folder, mesh)
        if isinstance(start, Finished):
            state = f"has all {start.steps} steps already"
            if start.early_ending is not None:
                state = f"has ended early, {start.early_ending}"
            say(f"finished  {folder.path} {state}; a larger --steps carries it on")
            yield start
            return

        config = replace(config, steps=start.steps, optim=start.optim)
        stack.enter_context(watching_ranks(mesh, folder.log_file(mesh.rank)))
        run_trackers = []
        if mesh.rank == 0:  # while the libraries still have the terminal, since wandb may ask for a key
            run_trackers = stack.enter_context(trackers(config, start, folder))
        if not config.log.verbose:
            stack.enter_context(noise_to(folder.log_file(mesh.rank)))
        if start.checkpoint is None:
            say(f"output    {folder.path}")
        else:
            say(f"output    {folder.path}, resumed after step {start.checkpoint.step}")
        if mesh.rank == 0:
            stack.callback(_write_report, folder)
        try:
            resources = stack.enter_context(Resources(mesh.device))
            clock = Clock(mesh.device)
            yield Run(config, mesh, folder, start.checkpoint, clock, resources, run_trackers, start.settings)
        except Exception as error:
            _record_failure(error, config, folder, mesh)
            raise


def _take_folder(job: Job, folder: RunFolder, mesh: distributed.Mesh) -> Start | Finished:
    """Collective. Find the newest sound checkpoint and set the folder back to it, unless the run is finished."""
    paths = mesh.from_first(folder.checkpoints.paths)
    checkpoint, damaged = newest_good(paths, lambda checkpoint: find_damage(checkpoint, mesh))
    start = _on_first_rank(mesh, folder, lambda: plan_start(folder, job, checkpoint, damaged))
    if isinstance(start, Finished):
        return start
    if job.config.hub.push:
        mesh.from_first(lambda: hub.make_repository(job.config.hub))
    _on_first_rank(mesh, folder, lambda: set_back_to_start(folder, job, start, damaged))
    return start


def _record_failure(error: Exception, config: RunConfig, folder: RunFolder, mesh: distributed.Mesh) -> None:
    """Note the error that is being handled in the run's folder, if it began on this rank, and in this rank's log."""
    began_elsewhere = is_lost_peer(error) or (isinstance(error, SharedError) and error.is_echo)
    if not began_elsewhere:
        if isinstance(error, RunError | UsageError):
            folder.note_failure(str(error))
        else:
            folder.note_failure(traceback.format_exc())
        if mesh.rank > 0:  # the first may be waiting for this one, until it is killed
            _write_report(folder)
    if not config.log.verbose:  # then stderr is the log, which also has what the libraries had to say of it
        print(hide_secrets(traceback.format_exc()), file=sys.stderr)


def _on_first_rank[T](mesh: distributed.Mesh, folder: RunFolder, action: Callable[[], T]) -> T:
    """Collective. Return the first rank's result. What the file system refuses there is blamed on --output-dir."""

    def act() -> T:
        try:
            return action()
        except OSError as error:
            raise UsageError(f"--output-dir {folder.path}: {error}") from None

    return mesh.from_first(act)


def _check_shared(folder: RunFolder, mesh: distributed.Mesh) -> None:
    """Collective. Every rank writes its part of a checkpoint, so all must see the first one's folder."""
    if mesh.size == 1:
        return
    name = _on_first_rank(mesh, folder, folder.write_probe)
    hosts_without_it = mesh.gather_objects(None if folder.has_probe(name) else socket.gethostname())
    _on_first_rank(mesh, folder, (folder.path / name).unlink)
    for rank, host in enumerate(hosts_without_it):
        if host is not None:
            raise UsageError(
                f"--output-dir {folder.path} is not the same folder for all ranks: rank {rank} on {host} does not see "
                "what the first has written there. Choose a folder on a file system that all nodes share"
            )


def find_damage(checkpoint: Checkpoint, mesh: distributed.Mesh) -> str | None:
    """Collective. Say what is wrong with the checkpoint, if anything is. Each rank reads a part of it."""
    return first_of_any_rank(mesh, checkpoint.damage("", mesh.rank, mesh.size))


def first_of_any_rank(mesh: distributed.Mesh, message: str | None) -> str | None:
    """Collective. Return the message of the lowest rank that has one."""
    return next((gathered for gathered in mesh.gather_objects(message) if gathered), None)


def _write_report(folder: RunFolder) -> None:
    """Write report.html, however the run has ended. The report's own failure must not hide how."""
    try:
        if (folder.path / METRICS).stat().st_size or (folder.path / FAILURE).exists():
            say(f"report    {write_report([folder.path])}")
    except (OSError, UsageError) as error:
        say(f"warning: could not write the report: {error}")
