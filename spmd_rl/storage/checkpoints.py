"""A run's checkpoints on the disk: their format, which of them are whole, and which are kept."""

import contextlib
import dataclasses
import json
import math
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import spmd_rl
from spmd_rl.config import CheckpointConfig
from spmd_rl.errors import UsageError

FORMAT_VERSION = 1
FOLDER = "checkpoints"  # in a run's

QUANTIZERS = "quantizers.json"  # in the trainer's state and in hf/, if the run is quantized
_MANIFEST, _BEST = "checkpoint.json", "best"


@dataclass(frozen=True)
class Checkpoint:
    """A folder has a step's name only while it is whole."""

    path: Path
    step: int
    metrics: dict[str, float | None]  # of that step
    ranks: int
    free_bytes: int  # what the memory plan was made for

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stored = json.loads((path / _MANIFEST).read_bytes())
            check_version(path, stored, FORMAT_VERSION)
            return cls(path, *(stored[field.name] for field in dataclasses.fields(cls)[1:]))
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise UsageError(
                f"the checkpoint {path} is damaged ({error!r}); move it away to use an earlier one"
            ) from None

    @classmethod
    def at(cls, path: Path) -> "Checkpoint | None":
        """The checkpoint that `path` is, or if it is a run's folder, the newest one in it."""
        return cls.read(path.resolve()) if (path / _MANIFEST).exists() else Checkpoints(path / FOLDER).newest()

    @property
    def state(self) -> Path:
        """The trainer's."""
        return self.path / "state"

    @property
    def model_files(self) -> Path:
        """All of a Hugging Face folder but its weights."""
        return self.path / "model"


class Checkpoints:
    """Only one rank may change them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def whole(self) -> list[Checkpoint]:
        """Oldest first."""
        paths = [path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(map(Checkpoint.read, paths), key=lambda checkpoint: checkpoint.step)

    def newest(self) -> Checkpoint | None:
        return next(reversed(self.whole()), None)

    def best(self, config: CheckpointConfig) -> Checkpoint | None:
        """Of equals, the earliest."""
        best = None
        for checkpoint in self.whole():
            if is_better(checkpoint.metrics, best, config):
                best = checkpoint
        return best

    def begin(self, step: int, metrics: dict[str, float | None], ranks: int, free_bytes: int) -> Checkpoint:
        """Empty folders to write into, under a name that nothing reads."""
        checkpoint = Checkpoint(self.folder / f"step-{step:06d}.partial", step, metrics, ranks, free_bytes)
        self.remove_partial()
        checkpoint.state.mkdir(parents=True)
        checkpoint.model_files.mkdir()
        return checkpoint

    def commit(self, checkpoint: Checkpoint, config: CheckpointConfig) -> None:
        """Give the checkpoint its name once all of it is on the disk, and only then remove older ones."""
        stored = {"format_version": FORMAT_VERSION, "spmd_rl": spmd_rl.__version__} | dataclasses.asdict(checkpoint)
        del stored["path"]
        (checkpoint.path / _MANIFEST).write_text(json.dumps(stored, indent=1) + "\n")
        flush_to_disk(*checkpoint.path.rglob("*"), checkpoint.path)
        checkpoint.path.rename(checkpoint.path.with_suffix(""))
        flush_to_disk(self.folder)
        self.prune(config)

    def prune(self, config: CheckpointConfig) -> None:
        best, link = self.best(config), self.folder / _BEST
        link.unlink(missing_ok=True)
        if best is not None:
            with contextlib.suppress(OSError):  # some file systems have no links
                link.symlink_to(best.path.name)
        for checkpoint in self.whole()[: -config.keep]:
            if checkpoint != best:
                checkpoint.path.rename(checkpoint.path.with_suffix(".partial"))
        self.remove_partial()

    def remove_partial(self) -> None:
        for path in self.folder.glob("step-*.partial"):
            shutil.rmtree(path, ignore_errors=True)


def is_better(metrics: dict[str, float | None], other: Checkpoint | None, config: CheckpointConfig) -> bool:
    """Whether these metrics beat the `other` checkpoint's by `--checkpoint.best`."""
    if config.best is None or (value := metrics.get(config.best)) is None or math.isnan(value):
        return False
    rival = None if other is None else other.metrics[config.best]
    return rival is None or (value > rival if config.best_is == "max" else value < rival)


def check_version(path: Path, stored: dict[str, object], known: int) -> None:
    if stored["format_version"] not in range(1, known + 1):
        raise UsageError(
            f"{path} has format version {stored['format_version']}, from spmd_rl {stored.get('spmd_rl')}; "
            f"this is spmd_rl {spmd_rl.__version__}, which reads up to version {known}"
        )


def flush_to_disk(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
