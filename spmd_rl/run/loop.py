"""The one loop: the cadence of steps, validation, logging, saving and stopping. It knows no algorithm."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import torch

from spmd_rl.batch import Metrics
from spmd_rl.config import AlgorithmConfig
from spmd_rl.errors import MismatchError, RunError, SharedError
from spmd_rl.inputs.common import ModelInputs
from spmd_rl.model.write import write_config
from spmd_rl.monitor.resources import over_ranks
from spmd_rl.run.background_saving import BackgroundSaver
from spmd_rl.run.context import Run, first_of_any_rank
from spmd_rl.run.hooks import Hooked, Hooks
from spmd_rl.run.saving import (
    amend_checkpoint,
    begin_checkpoint,
    is_best_validation,
    owing_checkpoint,
    record_early_ending,
    save_final_model,
)
from spmd_rl.run.session import Session
from spmd_rl.run.step_checks import as_plain_numbers, check_first_step
from spmd_rl.storage.checkpoints import Checkpoint
from spmd_rl.storage.resuming import check_metric
from spmd_rl.storage.run_folder import METRICS, VAL_SAMPLES
from spmd_rl.system.gc import freeze_live_objects
from spmd_rl.system.stopping import Stop
from spmd_rl.system.terminal import say

if TYPE_CHECKING:
    from spmd_rl.trainer.megatron import Trainer


class Learner(Hooked, Protocol):
    """What the loop needs of an algorithm."""

    models: Session
    trainer: "Trainer"

    @property
    def inputs(self) -> ModelInputs: ...
    def run_step(self, number: int) -> Metrics: ...
    def validate(self, steps_done: int) -> Metrics: ...
    def on_step_finished(self) -> None: ...
    def write_state(self, folder: Path) -> None: ...


@dataclass(frozen=True)
class Ending:
    """How a run has ended, if not by an error."""

    step: int  # the last that is done
    is_finished: bool  # the final model is written
    reason: str | None = None  # the signal or the limit that the run has met


def run_loop(algorithm: Learner, run: Run[AlgorithmConfig], stop: Stop) -> Ending:
    """Collective. Train up to the last step and write the final model, or save and return when told to stop."""
    loop = _Loop(algorithm, run, stop)
    loop.say_ready()
    if run.resumed is None:
        loop.validate_before_training()
    elif run.resumed.owes_validation:
        loop.make_up_validation(run.resumed)
    elif run.resumed.validated_later:
        loop.show_validation_again(run.resumed)
    with stop.listening(), loop.completing_checkpoint_on_failure():
        while not loop.is_at_the_end:
            loop.saver.check()
            reason = first_of_any_rank(run.mesh, stop.reason(is_saving=loop.saver.unfinished is not None))
            if reason is not None:
                loop.save_and_say(f"on {reason}")
                return Ending(loop.steps_done, is_finished=False, reason=reason)
            with loop.saving_on_failure():
                loop.step()
            loop.save_if_due()
        loop.save_at_the_end()
    return Ending(loop.steps_done, is_finished=True, reason=first_of_any_rank(run.mesh, stop.received_signal()))


class _Loop:
    """How far a run has come. All methods are collective."""

    def __init__(self, algorithm: Learner, run: Run[AlgorithmConfig], stop: Stop) -> None:
        self._algorithm = algorithm
        self._run = run
        self._stop = stop
        self.steps_done = run.resumed.step if run.resumed else 0
        self._first_step = self.steps_done + 1  # of this start
        self._saved_step = self.steps_done  # of the last checkpoint that was begun
        self._start_seconds = 0.0
        self.saver = BackgroundSaver(run, stop)
        self._hooks = Hooks(algorithm, run)

        # What the last finished step has left.
        self._metrics: Metrics = {}
        self._updates = self._count_updates()
        self._owes_validation = False  # one is due after that step, and has not succeeded
        self._early_ending = run.resumed.early_ending if run.resumed else None  # why that step is the last

    @property
    def is_at_the_end(self) -> bool:
        return self.steps_done >= self._run.config.steps or self._early_ending is not None

    def say_ready(self) -> None:
        total = time.time() - self._stop.born
        phases = self._run.clock.take()
        phases = {"inputs": total - sum(phases.values())} | phases
        parts = ", ".join(f"{name.removeprefix('time/')} {seconds:.0f} s" for name, seconds in phases.items())
        say(f"ready     after {total:.0f} s ({parts})")
        self._start_seconds = total

    def validate_before_training(self) -> None:
        metrics = self._validate()
        if metrics:
            self._run.log_metrics(0, metrics)
            names = [name for name in metrics if name.startswith("val/")]
            check_metric(self._run.config.checkpoint.best, names, RunError)

    def make_up_validation(self, checkpoint: Checkpoint) -> None:
        """Repeat a validation that failed. The step's line and its checkpoint get the metrics that they lack."""
        run = self._run
        run.mesh.from_first(lambda: run.folder.drop_lines_from(self.steps_done, [VAL_SAMPLES]))
        metrics = _stored_metrics(checkpoint) | self._validate()
        run.mesh.from_first(lambda: run.folder.drop_lines_from(self.steps_done, [METRICS]))
        with run.mesh.sharing_failure():
            run.log_metrics(self.steps_done, metrics)
        amend_checkpoint(run, checkpoint, metrics, self._early_ending)

    def show_validation_again(self, checkpoint: Checkpoint) -> None:
        """The hooks' state in this checkpoint is from before its validation, which was made up later."""
        stored = _stored_metrics(checkpoint)
        metrics = {name: value for name, value in stored.items() if name.startswith("val/")}
        if metrics:
            self._hooks.show_validation(self.steps_done, metrics)
            self._hooks.take_ending()  # the checkpoint has it already, unless the run is being carried on

    def step(self) -> None:
        """Take the next step, validate if that is due, and log the metrics."""
        run = self._run
        number = self.steps_done + 1
        updates_before = self._count_updates()
        with self._stop.timing("step"):
            self._train(number)
            if number % run.config.val.every == 0 or self.is_at_the_end:
                self._validate_step()
        with run.mesh.sharing_failure():
            run.log_metrics(number, self._metrics)
            check_metric(run.config.checkpoint.best, self._metrics, RunError)
        if number == self._first_step:
            check_first_step(run.config, self._algorithm.models.trained, number, updates_before)
            freeze_live_objects()  # the first step left the compiler's objects, which take a collection 0.15 s to walk

    def _train(self, number: int) -> None:
        run = self._run
        is_profiled = run.config.profile and number == min(2, run.config.steps)
        run.resources.take()  # so that its peaks are this step's
        trace = run.folder.path / f"trace-rank{run.mesh.rank}.json.gz"
        with profiling(trace, is_profiled), run.clock.phase("step"):
            metrics = as_plain_numbers(self._algorithm.run_step(number))
        instruments = run.clock.take() | run.resources.take()
        if number == self._first_step:
            instruments["time/start"] = self._start_seconds
        metrics |= over_ranks(run.mesh.gather_objects(instruments))
        self._hooks.show_step(number, metrics)
        self._metrics = metrics
        self._algorithm.on_step_finished()
        self.steps_done = number
        self._listen_for_ending()
        self._updates = self._count_updates()

        skipped = metrics.get("skipped_updates", 0)
        for role in self._algorithm.models.trained:
            skipped += metrics.get(f"{role}/skipped_updates", 0)
        if skipped:
            remedy = "; the loss scale is now lower" if metrics.get("loss_scale", 1) > 1 else ""
            say(f"warning: skipped {skipped:.0f} update(s) whose gradient was not finite{remedy}")

    def _validate_step(self) -> None:
        self._owes_validation = True
        try:
            self._metrics |= self._validate()
        except Exception:  # the step itself is finished
            self._run.log_metrics(self.steps_done, self._metrics)
            raise
        self._owes_validation = False

    def _validate(self) -> Metrics:
        with self._run.clock.phase("val"):
            metrics = as_plain_numbers(self._algorithm.validate(self.steps_done))
        seconds = self._run.clock.take()["time/val"]
        if not metrics:
            return {}
        self._hooks.show_validation(self.steps_done, metrics)
        if self.steps_done:  # a run has at least one step
            self._listen_for_ending()
        return metrics | {"time/val": seconds}

    def _listen_for_ending(self) -> None:
        reason = self._hooks.take_ending()
        if not self.is_at_the_end:
            self._early_ending = reason

    def save_if_due(self) -> None:
        """Begin a checkpoint, which is written while the run goes on. The last step's is left to `save_at_the_end`."""
        config = self._run.config
        if self.is_at_the_end:
            return
        is_due = self.steps_done % config.checkpoint.every == 0
        if is_due or is_best_validation(self._run, self._metrics, self.saver.unfinished):
            with self._run.clock.pause("save"):
                self._begin_checkpoint(copies_state=self._algorithm.models.plan.state_copy_bytes > 0)

    def save_and_say(self, why: str) -> None:
        with self._timing_last_save():
            self._save()
        say(f"stopped   {why} after step {self.steps_done}; the same command goes on from step {self._saved_step + 1}")

    def save_at_the_end(self) -> None:
        """Write hf/ first, since that is what users wait for, and then the last checkpoint."""
        run = self._run
        trainer = self._algorithm.trainer
        if self._early_ending is not None:
            say(f"ended     after step {self.steps_done} of {run.config.steps}: {self._early_ending}")
        with self._timing_last_save():
            self.saver.finish()
            if self._early_ending is not None:
                record_early_ending(run, self._early_ending)
            if trainer.adapters:  # their checkpoint is small, and may fit on a disk that has no room for hf/
                self._save()
                write_tokenizer = self._algorithm.inputs.tokenizer.save
                save_final_model(run, self.steps_done, trainer.save_adapter, write_tokenizer, is_adapter=True)
            with owing_checkpoint(run, self._has_unsaved_steps()):
                with self.saving_on_failure():
                    save_final_model(run, self.steps_done, trainer.save_hf, self._write_model_files)
                self._save()

    @contextlib.contextmanager
    def completing_checkpoint_on_failure(self) -> Iterator[None]:
        """Let a checkpoint that is being written reach the disk, before an error or a `sys.exit` ends the run."""
        try:
            yield
        except BaseException:
            try:
                self.saver.finish()
            except Exception as second_error:  # which must not hide the first
                say(f"warning: {second_error}")
            raise

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Save the last finished step after an error, if all ranks have the error and no model has moved on since."""
        try:
            yield
        except MismatchError:  # diverged weights must not displace sound ones
            raise
        except Exception as error:
            is_shared = isinstance(error, SharedError) or self._run.mesh.size == 1
            if is_shared and self._is_between_steps() and self._saved_step < self.steps_done:
                try:
                    self.save_and_say("by an error")
                except Exception as second_error:  # which must not hide the first
                    say(f"warning: {second_error}")
            raise

    def _save(self) -> None:
        """Return once the last finished step has a complete checkpoint."""
        self._begin_checkpoint(copies_state=False)
        self.saver.finish()

    def _begin_checkpoint(self, copies_state: bool) -> None:
        if not self._has_unsaved_steps():
            return
        self.saver.finish()
        with self._algorithm.models.deferring_tensors() as states:
            begun = begin_checkpoint(
                self._run,
                self.steps_done,
                self._metrics,
                self._write_state,
                self._write_model_files,
                self._owes_validation,
                self._early_ending,
            )
        self.saver.start(begun, states, copies_state)
        self._saved_step = self.steps_done

    def _has_unsaved_steps(self) -> bool:
        return self._saved_step < self.steps_done and self._run.config.checkpoint.keep > 0

    @contextlib.contextmanager
    def _timing_last_save(self) -> Iterator[None]:
        """No later step would log this time, so it is added to the last step's line."""
        run = self._run
        with run.clock.pause("save"):
            yield
        seconds = run.clock.take()["time/save"]
        if run.mesh.rank == 0:
            run.folder.add_to_last_metrics("time/save", seconds)

    def _write_state(self, folder: Path) -> None:
        self._algorithm.write_state(folder)
        self._hooks.write_state(folder)

    def _write_model_files(self, folder: Path) -> None:
        """Write all of a Hugging Face folder but its weights."""
        inputs = self._algorithm.inputs
        write_config(inputs.model, folder, inputs.tokenizer.stop_ids)
        inputs.tokenizer.save(folder)

    def _count_updates(self) -> dict[str, int]:
        return {role: trainer.updates for role, trainer in self._algorithm.models.trained.items()}

    def _is_between_steps(self) -> bool:
        has_gradients = any(trainer.pending_tokens for trainer in self._algorithm.models.trained.values())
        return not has_gradients and self._count_updates() == self._updates


def _stored_metrics(checkpoint: Checkpoint) -> Metrics:
    return {name: math.nan if value is None else value for name, value in checkpoint.metrics.items()}


@contextlib.contextmanager
def profiling(trace: Path, enabled: bool) -> Iterator[None]:
    if not enabled:
        yield
        return
    with torch.profiler.profile() as profile:
        yield
    profile.export_chrome_trace(str(trace))
