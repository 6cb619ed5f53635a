"""The rules for starting in a run's folder: whether a job begins, resumes, is already finished, or is refused."""

import dataclasses
import difflib
import functools
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from spmd_rl.config import OptimConfig, RunConfig, with_horizon, with_steps
from spmd_rl.errors import UsageError
from spmd_rl.storage.checkpoints import Checkpoint, Damaged
from spmd_rl.storage.fingerprints import fingerprint_objects
from spmd_rl.storage.run_folder import CONFIG, METRICS, MODEL, Identity, RunFolder
from spmd_rl.storage.settings import Change, Settings, digest_hidden_values, find_changes, flatten_options
from spmd_rl.system.terminal import say

# With one of these changed, a run may log metrics that it has not logged so far.
_FLAGS_THAT_ADD_METRICS = (
    "--reward.",
    "--loss.",
    "--env.",
    "--data.val",
    "--overlong.",
    "--advantage.",
    "--rollout.max-lag",
    "--critic.",
    "--curriculum.",
)
_FLAGS_OF_UPDATE_COUNT = ("--updates-per-step", "--passes", "--critic.warmup-steps")
# A user may change these to mend a last validation that has failed.
_FLAGS_OF_VALIDATION = ("--reward.", "--env.", "--val.", "--data.val")


@dataclass(frozen=True)
class Job:
    """A program that wants to start in a folder. Only a node's first rank fingerprints its models and its code."""

    algorithm: str
    algorithm_class: type
    config: RunConfig  # with the steps that it would have if it began now
    training_rows: int
    fingerprints_of_rows: dict[str, str]  # by flag
    find_identity: Callable[[], Identity]
    count_steps: Callable[[Checkpoint], int]  # all steps of the run, if it goes on from this checkpoint

    @functools.cached_property
    def identity(self) -> Identity:
        return self.find_identity()

    @functools.cached_property
    def salt(self) -> str:
        """The salt for the digests of hidden values, which a run keeps from its first start on."""
        return RunFolder(self.config.output_dir).manifest().get("salt") or uuid.uuid4().hex

    @functools.cached_property
    def objects(self) -> dict[str, str]:
        objects = fingerprint_objects(self.algorithm_class, self.config)
        objects |= digest_hidden_values(dataclasses.asdict(self.config), self.salt)
        if self.config.data.val:
            objects["--data.val"] = self.fingerprints_of_rows["--data.val"]
        return objects

    def settings(self, config: RunConfig) -> Settings:
        return Settings(flatten_options(dataclasses.asdict(config)), self.identity.code, self.objects)


@dataclass(frozen=True)
class Start:
    """How a run starts: from which checkpoint, if any, and with which schedule."""

    steps: int
    optim: OptimConfig  # with the ends of its warm-up and its decay
    settings: Settings
    checkpoint: Checkpoint | None
    run_id: str  # the same for as long as no logged step is taken back

    @property
    def first_logged_step(self) -> int:
        """The first step whose metrics this start logs."""
        if self.checkpoint is None:
            return 0
        if self.checkpoint.owes_validation:
            return self.checkpoint.step
        return self.checkpoint.step + 1


@dataclass(frozen=True)
class Finished:
    """The folder holds the run that was asked for, with its final model."""

    steps: int
    early_ending: str | None = None  # after which step, and why


def plan_start(folder: RunFolder, job: Job, checkpoint: Checkpoint | None, damaged: list[Damaged]) -> Start | Finished:
    """Refuse the job, or say how it starts and print what has changed. This writes nothing."""
    config = job.config
    if checkpoint is None and not damaged and not _has_results(folder):
        config = with_horizon(config)
        check_decay(config, config.updates)
        return Start(config.steps, config.optim, job.settings(config), None, uuid.uuid4().hex)

    _check_same_run(folder, job.algorithm, job.identity.fixed)
    before = folder.settings()
    if checkpoint is not None:
        checkpoint = folder.upgrade(checkpoint)
    step = checkpoint.step if checkpoint else 0
    config = replace(config, steps=_count_steps(folder, job, checkpoint))
    if folder.is_finished(config.steps) and step <= config.steps:
        config = with_horizon(config, before.options.get("--optim.decay-updates"))
        _refuse_changes(folder, find_changes(before, job.settings(config), type(config)))
        return Finished(config.steps, folder.early_ending())
    _check_resumable(folder, config, step, damaged)

    if checkpoint is None:
        config = with_horizon(config)
        check_decay(config, config.updates)
    else:
        assert checkpoint.settings is not None
        before = checkpoint.settings
        config = _continue_schedule(config, checkpoint, before)
        if config.steps > before.options["--steps"]:  # only that carries on a run which has ended early
            checkpoint = replace(checkpoint, early_ending=None)
    changes = find_changes(before, job.settings(config), type(config))
    if checkpoint is not None and (step == config.steps or checkpoint.early_ending):
        checkpoint = _check_ending(folder, config, checkpoint, changes)
    if step > before.options.get("--critic.warmup-steps", 0):  # until then, the policy's metrics are not logged
        _check_best_metric(folder, config, changes)
    for change in changes:
        say(f"changed   {change.description}")

    start = Start(config.steps, config.optim, job.settings(config), checkpoint, folder.manifest()["run_id"])
    if any(line["step"] >= start.first_logged_step for line in folder.lines(METRICS)):
        return replace(start, run_id=uuid.uuid4().hex)
    return start


def set_back_to_start(folder: RunFolder, job: Job, start: Start, damaged: list[Damaged]) -> None:
    """Set the folder back to the start's checkpoint, and record what it is asked to do."""
    config = replace(job.config, steps=start.steps, optim=start.optim)
    step = start.checkpoint.step if start.checkpoint else 0
    folder.set_models_aside(step, with_adapter=job.identity.fixed.get("--lora.rank", "0") != "0")
    for error in damaged:
        say(f"warning: {error}; it is now {folder.checkpoints.set_aside(error.path).name}, and step {step} is taken")
    ranking = config.checkpoint.ranking
    earlier_rankings = folder.manifest().get("rankings", []) if step else []
    rankings = [(name, direction) for name, direction in earlier_rankings if (name, direction) != ranking]
    if ranking is not None:
        rankings.append(ranking)
    folder.update_manifest(
        algorithm=job.algorithm,
        identity=job.identity.fixed,
        code=start.settings.files,
        objects=start.settings.objects,
        training_rows=job.training_rows,
        rankings=rankings,
        run_id=start.run_id,
        salt=job.salt,
        owes_checkpoint=False,
        early_ending=None,
    )
    folder.write_config(config)
    folder.drop_lines_from(step + 1 if step else 0)
    folder.checkpoints.link_best(rankings)
    folder.checkpoints.remove_partial()


def holds_finished_run(config: RunConfig) -> bool:
    """Whether the folder has the final model of these options, as far as can be told without reading the inputs."""
    folder = RunFolder(config.output_dir)
    steps = _find_finished_steps(folder, config)
    if steps is None:
        return False
    digests = digest_hidden_values(dataclasses.asdict(config), folder.manifest().get("salt", ""))
    return not any(change.affects_result for change in _compare_with_finished(folder, config, steps, digests))


def check_finished_run(job: Job) -> None:
    """Refuse the job as `plan_start` would refuse it in a finished folder, but without reading any weights."""
    folder = RunFolder(job.config.output_dir)
    steps = _find_finished_steps(folder, job.config)
    if steps is None:
        return
    _check_same_run(folder, job.algorithm, {"--data.train": job.fingerprints_of_rows["--data.train"]})
    _refuse_changes(folder, _compare_with_finished(folder, job.config, steps, job.objects))


def _find_finished_steps(folder: RunFolder, config: RunConfig) -> int | None:
    """Return the steps that these options ask for, if the folder has the final model of a run of that length."""
    last_step = folder.manifest().get("model_step")
    if last_step is None or not folder.is_finished(last_step):
        return None
    stored = folder.settings().options
    rows = folder.manifest().get("training_rows")
    if not config.epochs:
        steps = config.steps
    elif config.epochs == stored.get("--epochs"):
        steps = stored["--steps"]
    elif rows is not None:
        steps = with_steps(config, rows).steps
    else:
        return None
    return steps if folder.is_finished(steps) else None


def _compare_with_finished(folder: RunFolder, config: RunConfig, steps: int, objects: dict[str, str]) -> list[Change]:
    before = folder.settings()
    config = with_horizon(replace(config, steps=steps), before.options.get("--optim.decay-updates"))
    now = replace(before, options=flatten_options(dataclasses.asdict(config)), objects=objects)
    return find_changes(before, now, type(config))


def check_decay(config: RunConfig, last_update: int) -> None:
    """Refuse a run that would go on at a learning rate of 0."""
    optim = config.optim
    end = optim.decay_updates
    if end is None or end >= last_update or not optim.lr:
        return
    if not optim.min_lr:
        raise UsageError(
            f"the decay ends at update {end}, so from there to update {last_update} the learning rate would be 0; "
            f"pass --optim.decay-updates {last_update} to stretch the decay, or an --optim.min-lr to go on at"
        )
    say(
        f"warning: from update {end} (--optim.decay-updates) to {last_update}, "
        f"the learning rate is {optim.min_lr:g} (--optim.min-lr)"
    )


def check_metric(name: str | None, logged: Collection[str], kind: type[Exception]) -> None:
    """Raise `kind` if the metric of --checkpoint.best is not among those `logged`.

    A validation's metric is judged only once a validation is logged, and a step's once a step is.
    """
    if name is None:
        return
    alike = [other for other in logged if other.startswith("val/") == name.startswith("val/")]
    if alike and name not in alike:
        (nearest,) = difflib.get_close_matches(name, logged, n=1, cutoff=0)
        raise kind(f"--checkpoint.best {name} is not a metric of this run; the nearest is {nearest}")


def _has_results(folder: RunFolder) -> bool:
    """Tell whether the folder has a final model, or the metrics of any step."""
    return (folder.path / MODEL).exists() or any(line["step"] for line in folder.lines(METRICS))


def _check_best_metric(folder: RunFolder, config: RunConfig, changes: list[Change]) -> None:
    """Refuse a --checkpoint.best that the run has never logged, unless a change may add that metric."""
    if any(change.subject.startswith(_FLAGS_THAT_ADD_METRICS) for change in changes):
        return
    logged: set[str] = set()
    for line in folder.lines(METRICS):
        logged.update(line)
    check_metric(config.checkpoint.best, logged, UsageError)


def _count_steps(folder: RunFolder, job: Job, checkpoint: Checkpoint | None) -> int:
    """Count all steps of the run. One that has finished its --epochs keeps its count, whatever else has changed."""
    epochs = job.config.epochs
    if not epochs:
        return job.config.steps
    stored = folder.settings().options
    if stored.get("--epochs") == epochs and folder.is_finished(stored["--steps"]):
        return stored["--steps"]
    if checkpoint is None:
        return job.config.steps
    return job.count_steps(checkpoint)


def _continue_schedule(config: RunConfig, checkpoint: Checkpoint, before: Settings) -> RunConfig:
    """Fill in the schedule of a resumed run. A decay keeps the update at which it ends.

    But if the run keeps its length and that now takes another number of updates, the decay ends with the last one.
    """
    if config.optim.decay == "constant":
        return with_horizon(config)
    options = flatten_options(dataclasses.asdict(config))
    has_same_steps = config.steps == before.options["--steps"]
    has_same_length = config.epochs == before.options.get("--epochs") and (bool(config.epochs) or has_same_steps)
    has_same_updates = has_same_steps and all(
        before.options.get(flag, options.get(flag)) == options.get(flag) for flag in _FLAGS_OF_UPDATE_COUNT
    )
    updates_left = min(config.updates, round((config.steps - checkpoint.step) * config.updates_in_a_step))
    last_update = checkpoint.updates + updates_left
    end = before.options.get("--optim.decay-updates")
    if has_same_updates:
        last_update = min(last_update, config.updates)  # a user's algorithm may have made more than it declares
    elif has_same_length and updates_left:
        end = last_update
    config = with_horizon(config, end)
    if updates_left:
        check_decay(config, last_update)
    return config


def _check_ending(folder: RunFolder, config: RunConfig, checkpoint: Checkpoint, changes: list[Change]) -> Checkpoint:
    """For a run with no step left: refuse all changes but those to a last validation that is still owed.

    Returns the checkpoint, which says whether it owes that validation.
    """
    if config.data.val and "time/val" not in checkpoint.metrics:
        checkpoint = replace(checkpoint, owes_validation=True)
    if checkpoint.owes_validation:
        flags = [change for change in changes if change.subject.startswith("--")]
        changes = [change for change in flags if not change.subject.startswith(_FLAGS_OF_VALIDATION)]
    _refuse_changes(folder, changes)
    return checkpoint


def _refuse_changes(folder: RunFolder, changes: list[Change]) -> None:
    differences = [f"\n  {change.description}" for change in changes if change.affects_result]
    if differences:
        raise UsageError(
            f"--output-dir {folder.path} already holds a finished run, and this one changes:{''.join(differences)}\n"
            "Choose another --output-dir, or remove this one. More --steps or --epochs carry it on with the changes"
        )


def _check_same_run(folder: RunFolder, algorithm: str, fingerprints: dict[str, str]) -> None:
    manifest = folder.manifest()
    others = []
    if manifest["algorithm"] != algorithm:
        others.append("algorithm")
    for flag, fingerprint in fingerprints.items():
        is_named = flag.partition(" (")[0] in others  # by another of its fingerprints
        if manifest["identity"].get(flag, fingerprint) != fingerprint and not is_named:
            others.append(flag)
    if others:
        raise UsageError(
            f"--output-dir {folder.path} already holds a run with another {' and '.join(others)} "
            f"(see its {CONFIG}; what a file or a picture holds counts too); choose another folder, or remove it"
        )


def _check_resumable(folder: RunFolder, config: RunConfig, step: int, damaged: list[Damaged]) -> None:
    if damaged and not step:
        raise UsageError(f"{damaged[0]}, and there is no good one; restore it, or choose another --output-dir")
    if step > config.steps:
        length = f"--epochs {config.epochs:g}" if config.epochs else f"--steps {config.steps}"
        raise UsageError(f"{length}, but {folder.path} has a checkpoint of step {step} already")
    if (folder.path / MODEL).exists() and not damaged and _lacks_last_checkpoint(folder, step):
        raise UsageError(
            f"--output-dir {folder.path} already holds a finished run, without the checkpoint to carry it on from; "
            f"choose another folder, with --model.name {folder.path / MODEL} to start from its model"
        )


def _lacks_last_checkpoint(folder: RunFolder, step: int) -> bool:
    """Tell whether the final model is newer than the checkpoint of `step`, unless its own is owed or was damaged."""
    if folder.manifest().get("owes_checkpoint"):
        return False
    if step == 0:
        return True
    model_step = folder.manifest().get("model_step") or 0
    was_damaged = any(folder.checkpoints.folder.glob(f"step-{model_step:06d}.damaged*"))
    return step < model_step and not was_damaged
