"""The base of the algorithms that learn from their own samples."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from spmd_rl.batch import Batch, Metrics
from spmd_rl.config import OnPolicyConfig
from spmd_rl.config.models import REFERENCE, REWARD
from spmd_rl.config.sampling import usual_mismatch
from spmd_rl.data.training_rows import TrainingRows
from spmd_rl.errors import RunError
from spmd_rl.inputs.prompts import PromptInputs, prepare_prompts
from spmd_rl.losses.mismatch import CAPPED_ERROR, ERROR
from spmd_rl.monitor.thumbnails import write_thumbnails
from spmd_rl.rollout.accounting import describe_missing, evaluation_metrics
from spmd_rl.rollout.collect import Rollouts
from spmd_rl.rollout.groups import Groups
from spmd_rl.rollout.sampler import Sampler
from spmd_rl.run.algorithm import Algorithm
from spmd_rl.run.context import Run
from spmd_rl.run.curriculum import Curriculum
from spmd_rl.run.mismatch_guard import MismatchGuard
from spmd_rl.run.one_engine import OneEngineSampler
from spmd_rl.run.summary import show_inputs, show_prompts, show_steps
from spmd_rl.run.token_log import TokenLog
from spmd_rl.storage.run_folder import SAMPLES, VAL_SAMPLES
from spmd_rl.system.terminal import say

if TYPE_CHECKING:
    from spmd_rl.trainer.megatron import MegatronModel

_LOST_EPISODES = {  # by the metric that has their share
    "env/timeout": "were killed for taking longer than --env.timeout",
    "env/died": "ended because their process died",
    "env/prompt_length": "were not played, for first messages beyond --data.max-prompt-tokens",
}


class _WatchedRollouts(Rollouts):
    """Tells the mismatch guard and the curriculum of all groups that a step samples."""

    on_collected: Callable[[Groups], None]

    def collect(self, step: int, attempt: int = 0) -> Groups:
        groups = super().collect(step, attempt)
        self.on_collected(groups)
        return groups

    def use_sampler(self, sampler: Sampler) -> None:
        self._sampler = sampler


class OnPolicy[C: OnPolicyConfig](Algorithm[C, PromptInputs]):
    """An algorithm that learns from its own samples. It has `rollouts`, a `trainer`, and the `models` around them."""

    Config: ClassVar[type[OnPolicyConfig]] = OnPolicyConfig

    def __init__(self, config: C, inputs: PromptInputs, run: Run[C]) -> None:
        if run.mesh.rank % inputs.engine.tp == 0:  # the reward workers start while the models load
            inputs.scorer.warm_up()
        super().__init__(config, inputs, run)
        self._guard = MismatchGuard(config.mismatch.stop, self.trainer, list(self.models.trained.values()))
        reward_model = self._run_reward_model if REWARD in self.models.frozen else None
        self.rollouts = _WatchedRollouts(
            config, inputs, self.models.generating, run.mesh, run.clock, run.saved_state, reward_model
        )
        if config.rehearse:
            sampler = OneEngineSampler(config, inputs, self.models.generating, run.mesh, run.clock, reward_model)
            self.rollouts.use_sampler(sampler)
        self.rollouts.on_collected = self._note_groups
        self._has_finished_step = False
        self._token_log = TokenLog(run, self.trainer, inputs.tokenizer)
        self._curriculum: Curriculum | None = None
        if config.curriculum.drop_solved or type(self).choose_rows is not OnPolicy.choose_rows:
            rows = TrainingRows(inputs.train, run.saved_state)
            self._curriculum = Curriculum(config, rows, run.mesh, self.choose_rows)
            self.rollouts.choose_rows = self._curriculum.choose

    def choose_rows(
        self, step: int, proposed: list[int], rows: TrainingRows, rng: np.random.Generator
    ) -> Iterable[int]:
        """Return the rows to sample in place of the `proposed` ones, and as many. A row may come several times.

        `rng` is seeded by --seed, the step and the round of sampling, so a resumed run draws the same numbers.
        """
        return proposed

    # For a subclass's `step`

    @functools.cached_property  # and not a property, so that a subclass may set its own
    def reference(self) -> "MegatronModel":
        """The starting model, with its `logprobs(batch)`."""
        if REFERENCE not in self.models.frozen:
            raise RunError("no reference model is loaded; set `has_reference = True` in the algorithm's Config")
        return self.models.frozen[REFERENCE]

    def log_samples(self, step: int, groups: Groups, advantages: NDArray[np.float64] | None = None) -> None:
        """Write the groups' first --log.samples samples to samples.jsonl, with their advantages if given."""
        limit = None if self.config.log.samples < 0 else self.config.log.samples
        self._write_samples(SAMPLES, step, groups, advantages, limit)
        self._token_log.note_logged(groups.batch.sequences[:limit])

    def check_mismatch(self, step: int, terms: Metrics) -> None:
        """Stop the run if an update's terms, from a loss with its own `mismatch_terms`, exceed `--mismatch.stop`.

        What the trainer itself measures is checked before every update, with or without this call.
        """
        if CAPPED_ERROR in terms:
            self._guard.check(step, terms, self._guard.unchecked_tokens or self.trainer.pending_tokens)

    def finish_step(self, metrics: Metrics) -> Metrics:
        """Add what the trainer has measured, check that the weights are still shared, and print any warnings."""
        self._has_finished_step = True
        metrics = self._guard.finish_step() | metrics
        self._warn_of_mismatch(metrics[ERROR])
        _warn_of_rewards(metrics)
        metrics |= self.trainer.routing()
        metrics["weights/shared_fraction"] = self.models.generator.shared_fraction()
        return metrics

    def extra_validation(self, groups: Groups) -> Metrics:
        """Return any metrics of the validation's samples besides their rewards and lengths."""
        return {}

    # For the loop

    @classmethod
    @contextlib.contextmanager
    def prepare_inputs(cls, config: C) -> Iterator[PromptInputs]:
        with prepare_prompts(config) as inputs:
            show_inputs(config, inputs)
            show_steps(config, len(inputs.train), _describe_step(config), "--rollout.prompts-per-step")
            yield inputs

    @classmethod
    def show_rows(cls, inputs: PromptInputs) -> None:
        show_prompts(inputs)

    def run_step(self, number: int) -> Metrics:
        """Whatever a subclass's `step` calls or returns, the mismatch is guarded and logged."""
        self._has_finished_step = False
        with self._guard.watching(number), self._token_log.recording(number):
            metrics = self.step(number)
            if self._has_finished_step:
                metrics = self._guard.finish_step() | metrics
            else:
                metrics = self.finish_step(metrics)
        if self._curriculum is not None:
            metrics |= self._curriculum.count_step()
            if self._curriculum.has_solved_all:
                self.end_run("every row is solved (--curriculum.drop-solved)")
        return metrics

    def on_step_finished(self) -> None:
        self.rollouts.end_step()
        if self._curriculum is not None:
            self._curriculum.end_step()

    def write_state(self, folder: Path) -> None:
        super().write_state(folder)
        self.rollouts.save(folder)
        if self._curriculum is not None:
            self._curriculum.save(folder)

    def validate(self, steps_done: int) -> Metrics:
        groups = self.rollouts.validation(steps_done)
        if groups is None:
            return {}
        overall, by_subset = evaluation_metrics(groups)
        metrics = with_subsets(overall | self.extra_validation(groups), by_subset)
        if overall.get("reward/missing"):
            say(f"warning: in the validation, {describe_missing(groups)}")
        limit = None if self.config.log.samples else 0
        self._write_samples(VAL_SAMPLES, steps_done, groups, None, limit)
        return {f"val/{name}".removesuffix("/mean"): value for name, value in metrics.items()}

    def _note_groups(self, groups: Groups) -> None:
        self._guard.note_samples(groups.batch)
        if self._curriculum is not None:
            self._curriculum.note(groups)

    def _run_reward_model(self, batch: Batch) -> Tensor:
        with self.models.running(REWARD) as model:
            return model.values(batch)

    def _write_samples(
        self, file: str, step: int, groups: Groups, advantages: NDArray[np.float64] | None, limit: int | None
    ) -> None:
        errors = [score.errors[0] for score in groups.scores if score.errors]
        if errors:
            say(f"warning: {len(errors)} samples have no reward (--reward.on-error missing). The first: {errors[0]}")
        with self.run.mesh.sharing_failure():
            if self.run.mesh.rank == 0:
                write_thumbnails(self.run.folder.path, groups.batch.sequences[:limit])
                records = groups.records(self.inputs.tokenizer, advantages)
                self.run.folder.append(file, step, itertools.islice(records, limit))

    def _warn_of_mismatch(self, error: float) -> None:
        if not self._guard.step_measures.compared_tokens and not self.config.rollout.max_lag:
            say("warning: this step's mismatch is not measured, since no batch had fresh `sampled_logprobs`")
        usual = usual_mismatch(self.config.rollout.kv_dtype, self.config.train.products, self.inputs.quantizes_inputs)
        limit = self.config.mismatch.warn or usual
        if self._guard.step_measures.compared_tokens and (error > limit or math.isnan(error)):
            say(f"warning: the trainer/generator mismatch is {error:.6g}, above --mismatch.warn {limit}")


def with_subsets(overall: Metrics, by_subset: dict[str, Metrics]) -> Metrics:
    """Add each subset's metrics under its name. Where a name is taken already, the earlier metric stays."""
    metrics = overall
    for subset, subset_metrics in by_subset.items():
        metrics = {f"{subset}/{name}": value for name, value in subset_metrics.items()} | metrics
    return metrics


def _describe_step(config: OnPolicyConfig) -> str:
    rollout = config.rollout
    count = int(config.updates_in_a_step)
    updates = f"{count} updates" if count > 1 else "one update"
    return (
        f"{rollout.prompts_per_step} prompts x {rollout.samples_per_prompt} samples = {config.samples_per_step} "
        f"completions of up to {rollout.max_new_tokens} tokens, in {updates}"
    )


def _warn_of_rewards(metrics: Metrics) -> None:
    timeouts = metrics.get("reward/timeouts")
    if timeouts:
        say(f"warning: {timeouts:.0f} rewards timed out (--reward.timeout), and their samples got no advantage")
    elif math.isnan(metrics.get("reward/mean", 0)):
        say("warning: no sample of this step got a reward")
    for name, fate in _LOST_EPISODES.items():
        share = metrics.get(name)
        if share:
            say(f"warning: {share:.1%} of the episodes {fate}")
