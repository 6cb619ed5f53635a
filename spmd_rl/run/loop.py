"""The one loop: the cadence of steps, validation, logging, saving and stopping. It knows no algorithm."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch

from spmd_rl.batch import Metrics
from spmd_rl.config import RunConfig
from spmd_rl.errors import RunError, SharedError
from spmd_rl.monitor.resources import over_ranks
from spmd_rl.run.context import Run
from spmd_rl.run.saving import is_best_validation, save_checkpoint, save_final_model
from spmd_rl.storage.run_folder import check_metric
from spmd_rl.system.gc import keep_survivors
from spmd_rl.system.stopping import INTERRUPT, Stop
from spmd_rl.system.terminal import say

if TYPE_CHECKING:
    from spmd_rl.trainer.megatron import Trainer


class Learner(Protocol):
    """What the loop needs of an algorithm."""

    inputs: Any
    models: Any
    trainer: "Trainer"

    def step(self, number: int) -> Metrics: ...
    def validate(self, steps_done: int) -> Metrics: ...
    def on_step_finished(self) -> None: ...
    def write_state(self, folder: Path) -> None: ...


def run_loop(algorithm: Learner, run: Run, stop: Stop) -> None:
    """Collective. Train up to the configured step and write the final model, or save and return when told to stop."""
    total, phases = time.time() - stop.born, run.clock.take()
    phases = {"inputs": total - sum(phases.values())} | phases
    parts = ", ".join(f"{name.removeprefix('time/')} {seconds:.0f} s" for name, seconds in phases.items())
    say(f"ready     after {total:.0f} s ({parts})")

    loop, steps = _Loop(algorithm, run, stop), run.config.steps
    if not loop.done and (metrics := loop.validation()):
        run.log_metrics(0, metrics)
        check_metric(run.config.checkpoint.best, [name for name in metrics if name.startswith("val/")], RunError)
    with stop.listening():
        while loop.done < steps:
            if reason := next(filter(None, run.mesh.gather_objects(stop.reason())), None):
                loop.save_and_say(f"on {reason}")
                if reason == INTERRUPT:
                    raise KeyboardInterrupt
                return
            with loop.saving_on_failure():
                loop.step()
            is_due = loop.done % run.config.checkpoint.every == 0 or loop.done == steps
            if is_due or is_best_validation(run, loop.metrics):
                loop.save()
        if algorithm.trainer.adapters:
            save_final_model(run, algorithm.trainer.save_adapter, algorithm.inputs.tokenizer.save, is_adapter=True)
        save_final_model(run, algorithm.trainer.save_hf, algorithm.inputs.write_model_files)


class _Loop:
    """How far a run has come. All methods are collective."""

    def __init__(self, algorithm: Learner, run: Run, stop: Stop) -> None:
        self._algorithm, self._run, self._stop = algorithm, run, stop
        self._start = self._saved = self.done = run.resumed.step if run.resumed else 0
        self._finished = self._state()  # as the last finished step left it
        self.metrics: Metrics = {}  # of that step

    def step(self) -> None:
        run, number, steps = self._run, self.done + 1, self._run.config.steps
        with self._stop.timing("step"):
            run.resources.take()
            with _traced(run, run.config.profile and number == min(2, steps)), run.clock.phase("step"):
                metrics = self._algorithm.step(number)
            self.metrics = metrics | over_ranks(run.mesh.gather_objects(run.clock.take() | run.resources.take()))
            if number == self._start + 1:
                _check_updates(run.config, number, self._state()[0][0] - self._finished[0][0])
            self._algorithm.on_step_finished()
            self.done, self._finished = number, self._state()
            if count := metrics.get("skipped_updates", 0) + metrics.get("critic/skipped_updates", 0):
                say(f"warning: skipped {count:.0f} update(s) whose gradient was not finite")
            try:
                if number % run.config.val.every == 0 or number == steps:
                    self.metrics |= self.validation()
            except Exception:  # the step itself is finished
                run.log_metrics(number, self.metrics)
                raise
        with run.mesh.sharing_failure():
            run.log_metrics(number, self.metrics)
            check_metric(run.config.checkpoint.best, self.metrics, RunError)
        if number == self._start + 1:  # it left the compiler's objects, which take a collection 0.15 s to walk
            keep_survivors()

    def validation(self) -> Metrics:
        with self._run.clock.phase("val"):
            metrics = self._algorithm.validate(self.done)
        seconds = self._run.clock.take()["time/val"]
        return metrics | {"time/val": seconds} if metrics else {}

    def save(self) -> None:
        algorithm = self._algorithm
        if self._saved < self.done and self._run.config.checkpoint.keep:
            with self._stop.timing("save"):
                writers = algorithm.write_state, algorithm.inputs.write_model_files
                save_checkpoint(self._run, self.done, self.metrics, *writers)
            self._saved = self.done

    def save_and_say(self, why: str) -> None:
        self.save()
        say(f"stopped   {why} after step {self.done}; the same command goes on from step {self._saved + 1}")

    def _state(self) -> list[tuple[int, int]]:
        """Of each model that trains, the policy first."""
        return [(each.updates, each.pending_tokens) for each in self._algorithm.models.trained.values()]

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """That takes all ranks, and a trainer that has not begun on the next step's updates."""
        try:
            yield
        except Exception as error:
            is_shared = isinstance(error, SharedError) or self._run.mesh.size == 1
            if (
                is_shared
                and self._saved < self.done
                and self._state() == [(updates, 0) for updates, _ in self._finished]
            ):
                try:
                    self.save_and_say("by an error")
                except Exception as further:  # which must not hide the first
                    say(f"warning: {further}")
            raise


def _check_updates(config: RunConfig, step: int, made: int) -> None:
    """An algorithm of a user's own may make more than its options say."""
    declared, optim = config.updates_in_a_step, config.optim
    if made > math.ceil(declared) and optim.decay != "constant" and optim.decay_updates == config.updates:
        say(
            f"warning: step {step} made {made} updates, but the decay is laid out for {declared:g} a step, so it ends "
            f"early; pass --optim.decay-updates {made * config.steps}, or override `updates` in the algorithm's Config"
        )


@contextlib.contextmanager
def _traced(run: Run, enabled: bool) -> Iterator[None]:
    if not enabled:
        yield
        return
    with torch.profiler.profile() as profile:
        yield
    profile.export_chrome_trace(str(run.folder.path / f"trace-rank{run.mesh.rank}.json.gz"))
