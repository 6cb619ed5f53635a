"""A run's checkpoints on the disk: their format, which of them are complete, and which are kept."""

import contextlib
import dataclasses
import json
import math
import re
import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from spmd_rl.errors import UsageError
from spmd_rl.storage import integrity
from spmd_rl.storage.files import check_version, flush_to_disk, replace_file, stamp
from spmd_rl.storage.settings import Settings
from spmd_rl.system.terminal import say

FORMAT_VERSION = 2
FOLDER = "checkpoints"  # in a run's

UNTRAINED = "untrained.safetensors"  # in the trainer's state, if the model has tensors beside its text model's
QUANTIZERS = "quantizers.json"  # in the trainer's state and in hf/, if the run is quantized
ADAPTER = "adapter.json"  # in the trainer's state, if that holds only an adapter
BACKLOG = "backlog.npz"  # in the trainer's state, if lag has left groups unfinished
_MANIFEST = "checkpoint.json"
_OWN_CHECKSUM = "manifest_checksum"  # of the manifest's other keys. Earlier releases wrote none
_BEST = "best"


class Damaged(UsageError):
    """A checkpoint's files are missing, or no longer hold what was written."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)  # so that it can be pickled
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"the checkpoint {self.path} is damaged ({self.cause})"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder and its manifest. The folder gets its step's name only once it is complete."""

    path: Path
    step: int
    metrics: dict[str, float | None]  # of that step
    ranks: int
    free_bytes: int  # what the memory plan was made for
    checksums: dict[str, int] = dataclasses.field(default_factory=dict)
    settings: Settings | None = None  # with which that step was trained; version 1 has none
    owes_validation: bool = False  # one was due after that step, and failed
    validated_later: bool = False  # that validation was made up after the state had been written
    early_ending: str | None = None  # why the run ends with that step, before its --steps

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stored = json.loads((path / _MANIFEST).read_bytes())
            if _OWN_CHECKSUM in stored and stored[_OWN_CHECKSUM] != _checksum_of_manifest(stored):
                raise Damaged(path, f"{_MANIFEST} fails its checksum")
            check_version(path, stored, FORMAT_VERSION)
            if stored.get("settings") is not None:
                stored["settings"] = Settings(**stored["settings"])
            names = [field.name for field in dataclasses.fields(cls) if field.name != "path"]
            return cls(path, **{name: stored[name] for name in names if name in stored})
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise Damaged(path, f"{_MANIFEST} cannot be read: {error}") from None

    @classmethod
    def at(cls, path: Path) -> "Checkpoint | None":
        """Return the checkpoint that `path` is, or the newest intact one if `path` is a run's folder.

        Of the tensors, only the weights are checked. Raises `Damaged` if there are only damaged checkpoints,
        and `UsageError` for a run whose final model is newer, since its folder must not stand for an older one.
        """
        paths = Checkpoints(path / FOLDER).paths()
        if (path / _MANIFEST).exists():
            paths = [path.resolve()]
        newest, damaged = newest_good(paths, lambda checkpoint: checkpoint.damage("weight/"))
        if newest is None:
            if damaged:
                raise damaged[0]
            return None
        _refuse_newer_final_model(path, newest)
        for error in damaged:
            say(f"warning: {error}; taking that of step {newest.step}")
        return newest

    def write_manifest(self) -> None:
        stored = stamp(FORMAT_VERSION) | dataclasses.asdict(self)
        del stored["path"]
        stored[_OWN_CHECKSUM] = _checksum_of_manifest(stored)
        replace_file(self.path / _MANIFEST, json.dumps(stored, indent=1) + "\n")

    def damage(self, prefix: str = "", part: int = 0, parts: int = 1) -> str | None:
        """Say what is damaged, if anything. `integrity.find_damage` explains the arguments."""
        return integrity.find_damage(self.path, self.checksums, prefix, part, parts)

    @property
    def state(self) -> Path:
        """The folder with the trainer's state."""
        return self.path / "state"

    @property
    def updates(self) -> int:
        """The number of updates that the policy's optimizer has made."""
        return json.loads((self.state / "counts.json").read_bytes())["updates"]

    @property
    def model_files(self) -> Path:
        """The folder with all files of a Hugging Face model except the weights."""
        return self.path / "model"


def _checksum_of_manifest(stored: dict[str, object]) -> int:
    others = {key: value for key, value in stored.items() if key != _OWN_CHECKSUM}
    return zlib.crc32(json.dumps(others).encode())


def _refuse_newer_final_model(run: Path, checkpoint: Checkpoint) -> None:
    try:
        model_step = json.loads((run / "run.json").read_bytes()).get("model_step") or 0
    except (OSError, ValueError, AttributeError):  # it is no run's folder
        return
    if model_step > checkpoint.step and (run / "hf").is_dir():
        models = str(run / "hf")
        if (checkpoint.state / ADAPTER).exists():
            models += f" and {run / 'adapter'}"
        raise UsageError(
            f"{run} has finished {model_step} steps, but its newest good checkpoint is of step {checkpoint.step}. "
            f"The final model needs no export, and is in {models}; name that, "
            f"or {checkpoint.path} for step {checkpoint.step}"
        )


type Check = Callable[[Checkpoint], str | None]  # says what is damaged, if anything
type Ranking = tuple[str, str]  # a metric, and whether its `max` or its `min` is best


def newest_good(paths: list[Path], check: Check = Checkpoint.damage) -> tuple[Checkpoint | None, list[Damaged]]:
    """Return the newest intact checkpoint among `paths`, and an error for each newer one that is damaged."""
    damaged: list[Damaged] = []
    for path in reversed(paths):
        try:
            checkpoint = Checkpoint.read(path)
            cause = check(checkpoint)
            if cause is None:
                return checkpoint, damaged
            damaged.append(Damaged(path, cause))
        except Damaged as error:
            damaged.append(error)
    return None, damaged


class Checkpoints:
    """A run's folder of checkpoints, which only one rank may change.

    A checkpoint is removed only in `commit`, once a newer one has been read back.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def paths(self) -> list[Path]:
        """List the folders of the complete checkpoints, oldest first."""
        paths = (path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name))
        return sorted(paths, key=lambda path: int(path.name.removeprefix("step-")))

    def whole(self) -> list[Checkpoint]:
        """List the checkpoints whose manifests can be read, oldest first."""
        checkpoints = []
        for path in self.paths():
            with contextlib.suppress(Damaged):
                checkpoints.append(Checkpoint.read(path))
        return checkpoints

    def newest(self) -> Checkpoint | None:
        checkpoints = self.whole()
        return checkpoints[-1] if checkpoints else None

    def best(self, ranking: Ranking) -> Checkpoint | None:
        """Return the best checkpoint. Of equally good ones, it is the earliest."""
        best = None
        for checkpoint in self.whole():
            if is_better(checkpoint.metrics, best, ranking):
                best = checkpoint
        return best

    def set_aside(self, path: Path) -> Path:
        """Rename a damaged checkpoint, so that nothing reads or removes it. Returns the new path."""
        target = path.with_suffix(".damaged")
        number = 0
        while target.exists():
            number += 1
            target = path.with_suffix(f".damaged{number}")
        return path.rename(target)

    def begin(self, step: int, metrics: dict[str, float | None], ranks: int, free_bytes: int) -> Checkpoint:
        """Make a checkpoint's empty folders, under a temporary name that nothing reads."""
        checkpoint = Checkpoint(self.folder / f"step-{step:06d}.partial", step, metrics, ranks, free_bytes)
        self.remove_partial()
        checkpoint.state.mkdir(parents=True)
        checkpoint.model_files.mkdir()
        return checkpoint

    def seal(self, checkpoint: Checkpoint) -> Checkpoint:
        """Write the manifest with the checksums, and flush everything to the disk. Call it after all other writes."""
        if not checkpoint.model_files.is_dir():  # torch's writer would have made the folder again, with its files alone
            raise FileNotFoundError(f"{checkpoint.path} was removed while it was being written")
        checkpoint = dataclasses.replace(checkpoint, checksums=integrity.checksums(checkpoint.path))
        checkpoint.write_manifest()
        flush_to_disk(*checkpoint.path.rglob("*"), checkpoint.path)
        return checkpoint

    def commit(self, verified: Checkpoint, keep: int, rankings: list[Ranking]) -> None:
        """Give a sealed checkpoint its name. Then keep the newest few, and the best by each ranking."""
        verified.path.rename(verified.path.with_suffix(""))
        flush_to_disk(self.folder)
        best = self.link_best(rankings)
        for checkpoint in self.whole()[:-keep]:
            if checkpoint not in best:
                checkpoint.path.rename(checkpoint.path.with_suffix(".partial"))
        self.remove_partial()

    def link_best(self, rankings: list[Ranking]) -> list[Checkpoint]:
        """Return the best checkpoint by each ranking that has one, and point the link `best` at the last of them."""
        candidates = [self.best(ranking) for ranking in rankings]
        best = [checkpoint for checkpoint in candidates if checkpoint is not None]
        if best:
            with contextlib.suppress(OSError):  # some file systems have no links
                new_link = self.folder / f"{_BEST}.partial"
                new_link.unlink(missing_ok=True)
                new_link.symlink_to(best[-1].path.name)
                new_link.replace(self.folder / _BEST)
        return best

    def remove_partial(self) -> None:
        for path in self.folder.glob("step-*.partial"):
            shutil.rmtree(path, ignore_errors=True)


def is_better(metrics: dict[str, float | None], other: Checkpoint | None, ranking: Ranking) -> bool:
    """Tell whether a step with these metrics ranks above `other`. A step without the metric never does."""
    name, direction = ranking
    value = metrics.get(name)
    if value is None or math.isnan(value):
        return False
    rival = other.metrics[name] if other else None
    if rival is None:
        return True
    return value > rival if direction == "max" else value < rival
