"""What every algorithm inherits: its options, its checks, its models, and its place in the one loop.

Megatron and vLLM are imported late, so that a dry run and bad input do not wait for them.
"""

import contextlib
import functools
import itertools
import os
import sys
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from spmd_rl.batch import Batch, Metrics
from spmd_rl.config import MismatchConfig, OnPolicyConfig, RunConfig, SupervisedConfig, checked, with_steps
from spmd_rl.config.sampling import usual_mismatch
from spmd_rl.data.examples import Example
from spmd_rl.errors import RunError, UsageError
from spmd_rl.inputs.examples import ExampleInputs, checked_examples
from spmd_rl.inputs.prompts import PromptInputs, checked_prompts
from spmd_rl.losses import LikelihoodLoss, PreferenceLoss
from spmd_rl.losses.base import FRESH, lasting_mismatch
from spmd_rl.rollout.collect import Rollouts
from spmd_rl.rollout.groups import Groups
from spmd_rl.run import cli
from spmd_rl.run.context import Run, started
from spmd_rl.run.loop import run_loop
from spmd_rl.storage import hub
from spmd_rl.storage.run_folder import SAMPLES, VAL_SAMPLES, RunFolder
from spmd_rl.system.distributed import leave_the_device
from spmd_rl.system.gc import importing
from spmd_rl.system.stopping import Stop, handlers_restored
from spmd_rl.system.terminal import say

if TYPE_CHECKING:
    from spmd_rl.trainer.megatron import ScoringModel, Trainer


class Algorithm(ABC):
    """Every rank builds one and calls the same methods in the same order: all but the class's own are collective."""

    name: ClassVar[str]  # in messages, and in the run's folder, which no other algorithm may resume
    Config: ClassVar[Any]  # the dataclass of its options
    uses_reference: ClassVar[bool] = False  # it loads the starting model itself, and drops it before the trainer comes

    trainer: "Trainer"
    models: Any

    def __init__(self, config: Any, inputs: Any, run: Run) -> None:
        self.config, self.inputs, self.run = config, inputs, run

    @abstractmethod
    def step(self, number: int) -> Metrics:
        """Train on one batch. Steps count from 1, and the number alone should decide the rows and the seeds."""

    @abstractmethod
    def validate(self, steps_done: int) -> Metrics:
        """Metrics under val/, or none if there is nothing to validate on."""

    def on_step_finished(self) -> None:  # noqa: B027
        """`step` has returned, so what it has left counts for `write_state`."""

    def write_state(self, folder: Path) -> None:
        """Write all that decides the next step, besides its number and the options."""
        self.trainer.save(folder)

    @classmethod
    @abstractmethod
    def checked_inputs(cls, config: Any) -> contextlib.AbstractContextManager[Any]:
        """Read and describe the inputs, or raise `UsageError`."""

    @classmethod
    def options(cls, args: list[str]) -> Any:
        return cli.parse(cls.Config, args, cls.name)

    @classmethod
    def train(cls, config: RunConfig) -> Path:
        """Collective. A whole run, from checking its inputs to writing the final model. Returns its folder."""
        if cls.Config.__module__.startswith("spmd_rl.") and not isinstance(config, cls.Config):
            raise UsageError(f"{cls.__name__} takes a {cls.Config.__name__}, and not a {type(config).__name__}")
        try:
            with handlers_restored():
                cls._whole_run(config)
        finally:
            leave_the_device()
        return RunFolder(config.output_dir).path

    @classmethod
    def _whole_run(cls, config: RunConfig) -> None:
        stop = Stop(checked(config).checkpoint.time_limit)
        if not config.dry_run:
            RunFolder(config.output_dir).check_usable()
        with cls.checked_inputs(config) as inputs:
            config = with_steps(config, len(inputs.train))
            if config.dry_run:
                inputs.show_plan(config)
                inputs.show_rows()
                return
            RunFolder(config.output_dir).check_usable(with_adapter=inputs.model.adapter is not None)
            frozen = [each.model for each in inputs.workload.further if not each.trains]
            frozen += [inputs.model] if cls.uses_reference or inputs.model.adapter else []
            with started(cls.name, config, lambda: inputs.identity(config, frozen)) as run:
                if run is not None:
                    _check_same_rows(run, inputs)
                    run.mesh.from_first(lambda: config.hub.push and hub.make_repository(config.hub))
                    run_loop(cls(run.config, inputs, run), run, stop)
        folder = RunFolder(config.output_dir)
        if config.hub.push and os.environ.get("RANK", "0") == "0" and folder.is_finished(config.steps):
            hub.push(config.hub, folder.path)

    @classmethod
    def main(cls) -> None:
        """Be one rank of the program, with the flags of the command line."""
        cli.run(lambda: cls.train(cls.options(sys.argv[1:])))


def _check_same_rows(run: Run, inputs: Any) -> None:
    """Collective. A script may have drawn or shuffled them without a seed."""
    for flag, rows in {"--data.train": inputs.train, "--data.val": inputs.val}.items():
        if len(set(run.mesh.gather_objects(rows and rows.fingerprint))) > 1:
            raise UsageError(f"the ranks have different rows for {flag}; all must have the same, in the same order")


class OnPolicy(Algorithm):
    """An algorithm that learns from its own samples. It has `rollouts`, a `trainer`, and the `models` around them."""

    Config = OnPolicyConfig

    def __init__(self, config: OnPolicyConfig, inputs: PromptInputs, run: Run) -> None:
        super().__init__(config, inputs, run)
        if run.mesh.rank % inputs.engine.tp == 0:
            inputs.scorer.warm_up()
        with run.clock.phase("import"), importing():
            from spmd_rl.run.colocation import Colocation  # noqa: PLC0415

        self.models = Colocation(config, inputs, run)
        self.trainer = self.models.trainer
        saved = run.resumed.state if run.resumed else None
        judging = self.models.judging if config.reward.model else None
        self.rollouts = Rollouts(config, inputs, self.models.generating, run.mesh, run.clock, saved, judging)

    @functools.cached_property  # which a subclass may overwrite with its own
    def reference(self) -> "ScoringModel":
        """The starting model, with its `logprobs(batch)`."""
        if not self.config.has_reference:
            raise RunError("no reference model is loaded; set `has_reference = True` in the algorithm's Config")
        return self.models.frozen["reference"]

    def on_step_finished(self) -> None:
        self.rollouts.end_step()

    def write_state(self, folder: Path) -> None:
        super().write_state(folder)
        self.rollouts.save(folder)

    def validate(self, steps_done: int) -> Metrics:
        if (groups := self.rollouts.validation(steps_done)) is None:
            return {}
        metrics = groups.metrics() | self.further_validation(groups) | {"rows": len(groups.prompts)}
        for name, part in groups.subsets().items():
            own = part.metrics() | {"rows": len(part.prompts)}
            metrics |= {key: value for measure, value in own.items() if (key := f"{name}/{measure}") not in metrics}
        self._write_samples(VAL_SAMPLES, steps_done, groups, None, None if self.config.log.samples else 0)
        return {f"val/{name}".removesuffix("/mean"): value for name, value in metrics.items()}

    def further_validation(self, groups: Groups) -> Metrics:
        """What else there is to say of the validation's samples."""
        return {}

    def log_samples(self, step: int, groups: Groups, advantages: Any = None) -> None:
        self._write_samples(
            SAMPLES, step, groups, advantages, None if (count := self.config.log.samples) < 0 else count
        )

    def _write_samples(self, file: str, step: int, groups: Groups, advantages: Any, count: int | None) -> None:
        if errors := [score.errors[0] for score in groups.scores if score.errors]:
            say(f"warning: {len(errors)} samples have no reward (--reward.on-error missing). The first: {errors[0]}")
        with self.run.mesh.sharing_failure():
            if self.run.mesh.rank == 0:
                records = groups.records(self.inputs.tokenizer, advantages)
                self.run.folder.append(file, step, itertools.islice(records, count))

    def check_mismatch(self, step: int, terms: Metrics) -> None:
        """Before an update, with terms that hold the means of `mismatch_terms` over its tokens."""
        limits: MismatchConfig = self.config.mismatch
        error = lasting_mismatch(terms, self.trainer.pending_tokens)
        if limits.stop is not None and not error <= limits.stop:  # true for NaN too
            raise RunError(
                f"the mismatch at step {step} is {terms['mismatch/mult_prob_error']:.6g}, above --mismatch.stop "
                f"{limits.stop}: the trainer and the generator give the sampled tokens different probabilities, so "
                "the update would be for another policy than the one that was sampled. Either the weights have "
                "diverged (lower --optim.lr), or the two compute different models. The update was not applied."
            )

    def finish_step(self, metrics: Metrics) -> Metrics:
        """Collective. Check that the weights are still shared, and warn of what looks wrong."""
        quantization = self.inputs.quantization
        is_rounded = self.config.rollout.kv_dtype == "fp8" or bool(quantization and quantization.scheme.sites("input"))
        limit = self.config.mismatch.warn or usual_mismatch(is_rounded)
        if not (error := metrics.get("mismatch/mult_prob_error", 1)) <= limit and metrics.get(FRESH, 1):
            say(f"warning: the trainer/generator mismatch is {error:.6g}, above --mismatch.warn {limit}")
        if count := metrics.get("reward/timeouts"):
            say(f"warning: {count:.0f} rewards timed out (--reward.timeout), and their samples got no advantage")
        elif (mean := metrics.get("reward/mean", 0)) != mean:
            say("warning: no sample of this step got a reward")
        for name, what in _LOST_EPISODES.items():
            if share := metrics.get(f"env/{name}"):
                say(f"warning: {share:.1%} of the episodes {what}")
        return metrics | self.trainer.routing() | {"weights/shared_fraction": self.models.generator.shared_fraction()}

    @classmethod
    @contextlib.contextmanager
    def checked_inputs(cls, config: OnPolicyConfig) -> Iterator[PromptInputs]:
        with checked_prompts(config) as inputs:
            rollout, updates = config.rollout, int(config.updates_in_a_step)
            count = rollout.prompts_per_step * rollout.samples_per_prompt
            step = (
                f"{rollout.prompts_per_step} prompts x {rollout.samples_per_prompt} samples = {count} completions "
                f"of up to {rollout.max_new_tokens} tokens, in {f'{updates} updates' if updates > 1 else 'one update'}"
            )
            inputs.describe(config, rollout.prompts_per_step, "--rollout.prompts-per-step", step)
            yield inputs


_LOST_EPISODES = {
    "timeout": "were killed for taking longer than --env.timeout",
    "died": "ended because their process died",
    "prompt_length": "were dropped for first messages beyond --data.max-prompt-tokens",
}


class Supervised(Algorithm):
    """An algorithm that learns from given text, by its `loss`. It starts no generator."""

    Config = SupervisedConfig
    pairs: ClassVar[bool] = False  # whether a row is a chosen and a rejected sequence

    def __init__(self, config: SupervisedConfig, inputs: ExampleInputs, run: Run) -> None:
        super().__init__(config, inputs, run)
        with run.clock.phase("import"), importing():
            from spmd_rl.run.models import Models  # noqa: PLC0415

        self.models = Models(inputs, run)
        self.before_loading()
        self.trainer = self.models.load_trainer()

    def before_loading(self) -> None:
        """For work that needs the device to itself."""

    @abstractmethod
    def loss(self, batch: Batch) -> LikelihoodLoss | PreferenceLoss:
        """Its terms are means over its `count`."""

    def step(self, number: int) -> Metrics:
        batch = self.batch_of_step(number)
        with self.models.training():
            terms = self.trainer.forward_backward(batch, self.loss(batch), last=True)
            return terms | self.trainer.optim_step() | {"tokens": batch.token_count}

    def validate(self, steps_done: int) -> Metrics:
        totals = defaultdict[str, Counter[str]](Counter)
        val = self.inputs.val
        for source, rows in val.parts.items() if val else ():
            for batch in self._batches_of(rows):
                loss = self.loss(batch)
                with self.models.training():
                    sums = {name: x * loss.count for name, x in self.trainer.evaluate(batch, loss).items()}
                for prefix in dict.fromkeys(("val/", f"val/{source}/" if source else "val/")):
                    totals[prefix].update(sums | {"": loss.count, "rows": len(batch) // batch.together})
        return {
            prefix + name: total if name == "rows" else total / sums[""]
            for prefix, sums in totals.items()
            for name, total in sums.items()
            if name
        }

    def batch_of_step(self, number: int) -> Batch:
        return self._batch(self.inputs.train.of_step(number, self.config.train.batch_size, self.config.seed))

    def validation_batches(self) -> Iterator[Batch]:
        return itertools.chain.from_iterable(
            map(self._batches_of, self.inputs.val.parts.values() if self.inputs.val else ())
        )

    def _batches_of(self, rows: range) -> Iterator[Batch]:
        return map(self._batch, itertools.batched(map(self.inputs.val.__getitem__, rows), self.config.val.batch_size))

    def _batch(self, examples: Iterable[Example]) -> Batch:
        return Batch(tuple(each for example in examples for each in example.sequences), together=1 + self.pairs)

    @classmethod
    @contextlib.contextmanager
    def checked_inputs(cls, config: SupervisedConfig) -> Iterator[ExampleInputs]:
        inputs, size = checked_examples(config, cls.pairs), config.train.batch_size
        inputs.describe(config, size, "--train.batch-size", f"{size} {'pairs' if cls.pairs else 'rows'}")
        yield inputs
