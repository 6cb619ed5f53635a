"""A run's folder, and the format of what is stored in it."""

import contextlib
import dataclasses
import json
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from spmd_rl.config import RunConfig
from spmd_rl.config.secrets import hide_secrets, without_secrets
from spmd_rl.errors import RunError, UsageError
from spmd_rl.storage import locks, migration
from spmd_rl.storage.checkpoints import FOLDER, Checkpoint, Checkpoints
from spmd_rl.storage.files import Json, JsonObject, check_version, flush_to_disk, replace_file, stamp, to_strict_json
from spmd_rl.storage.settings import Settings, flatten_options
from spmd_rl.storage.settings import by_flag as by_flag

FORMAT_VERSION = 2  # of run.json
_FAILURE_VERSION = 1
_CHECKED_BYTES = 2**25  # from the start of each file of a final model, which covers all files but the weights

_MANIFEST = "run.json"
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
VAL_SAMPLES = "val_samples.jsonl"
TOKENS = "tokens.jsonl"
FAILURE = "failure.json"
EVALUATION = "eval.json"
MODEL = "hf"
_ADAPTER = "adapter"


@dataclass(frozen=True)
class Identity:
    """The fingerprints of a run's inputs, each under a flag, a path or a description."""

    fixed: dict[str, str]  # what must stay the same throughout a run
    code: dict[str, str] = dataclasses.field(default_factory=dict)  # the user's files, which may change

    def across_nodes(self) -> dict[str, str]:
        """Return what all nodes of a job must agree on. Their files may lie under different paths."""
        return self.fixed | {"the code of the rewards or the environment": " ".join(sorted(self.code.values()))}


class RunFolder:
    """A run's folder. Only the first rank writes here, apart from each rank's log and its part of a checkpoint."""

    def __init__(self, output_dir: str) -> None:
        self.path = Path(output_dir).expanduser()
        self.checkpoints = Checkpoints(self.path / FOLDER)

    def check_usable(self, resumable: bool = True, with_adapter: bool = False) -> None:
        """Refuse a folder in which we could not write, or would overwrite something other than a run to resume."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UsageError(f"--output-dir {self.path}: {nearest} is not a folder that can be written to")
        names = [_MANIFEST, CONFIG, METRICS, SAMPLES, VAL_SAMPLES, TOKENS, FAILURE, MODEL, FOLDER, EVALUATION]
        if with_adapter:
            names.append(_ADAPTER)
        taken = [name for name in names if (self.path / name).exists()]
        if taken and not (resumable and self.manifest()):
            raise UsageError(f"--output-dir {self.path} already holds {', '.join(taken)}; choose another, or remove it")

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Keep other jobs out for as long as the context lasts."""
        return locks.locked(self.path)

    def write_probe(self) -> str:
        """Make an empty file, by which other nodes can tell that they share this folder, and return its name."""
        probe = self.path / f"probe-{uuid.uuid4().hex}"
        probe.touch()
        return probe.name

    def has_probe(self, name: str) -> bool:
        """Tell whether this node sees the file that `write_probe` has made."""
        with contextlib.suppress(OSError):
            # A network file system may remember that the folder was missing. Making it asks the server again.
            self.path.mkdir(parents=True, exist_ok=True)
            return (self.path / name).exists()
        return False

    def is_finished(self, steps: int) -> bool:
        """Whether hf/ is the model of a run of this many steps, and the run has also written all that follows it.

        A run that has ended early would have ended alike with any --steps from its last step up to its own.
        """
        manifest = self.manifest()
        last_step = manifest.get("model_step")
        if last_step is None or manifest.get("owes_checkpoint") or not (self.path / MODEL).is_dir():
            return False
        if manifest.get("early_ending"):
            return last_step <= steps <= manifest["early_ending"]["planned_steps"]
        return last_step == steps

    def early_ending(self) -> str | None:
        """Say after which step and why the run has ended early, if it has done so and has its final model."""
        manifest = self.manifest()
        if not (manifest.get("early_ending") and manifest.get("model_step")):
            return None
        return f"after step {manifest['model_step']}: {manifest['early_ending']['reason']}"

    def manifest(self) -> JsonObject:
        """What run.json holds, in today's version. It is empty unless this is a run's folder."""
        try:
            manifest = json.loads((self.path / _MANIFEST).read_bytes())
        except (OSError, ValueError):
            return {}
        if not (isinstance(manifest, dict) and {"spmd_rl", "format_version"} <= manifest.keys()):
            return {}
        check_version(self.path, manifest, FORMAT_VERSION)
        if manifest["format_version"] == FORMAT_VERSION:
            return manifest
        return migration.upgrade_manifest(manifest, self._options_if_stored())

    def update_manifest(self, **changes: Json) -> None:
        manifest = self.manifest() | changes | stamp(FORMAT_VERSION)
        replace_file(self.path / _MANIFEST, json.dumps(manifest, sort_keys=True) + "\n")

    def settings(self) -> Settings:
        """Return the settings of the run's latest start."""
        manifest = self.manifest()
        return Settings(self._options(), manifest["code"], manifest["objects"])

    def description(self) -> tuple[str, JsonObject]:
        """The run's algorithm, and its options by flag, as far as the folder has them."""
        return self.manifest().get("algorithm", ""), self._options_if_stored()

    def write_config(self, config: RunConfig) -> None:
        """Store the options of a new start, and remove the record of an earlier start's failure."""
        options = without_secrets(dataclasses.asdict(config))
        replace_file(self.path / CONFIG, yaml.safe_dump(options, sort_keys=False))
        (self.path / FAILURE).unlink(missing_ok=True)

    def note_failure(self, message: str) -> None:
        """Record why the run has failed, for the report. The record stays until the run starts again."""
        record = stamp(_FAILURE_VERSION) | {"time": time.strftime("%Y-%m-%d %H:%M:%S %Z")}
        record["message"] = hide_secrets(message)
        with contextlib.suppress(OSError):
            replace_file(self.path / FAILURE, json.dumps(record) + "\n")

    def upgrade(self, checkpoint: Checkpoint) -> Checkpoint:
        """Complete one of this run's checkpoints with what an earlier release did not store in it."""
        if checkpoint.settings is not None:
            return checkpoint
        settings = migration.checkpoint_settings(self.manifest())
        owes_validation = migration.owes_validation(settings, checkpoint.step, checkpoint.metrics)
        return dataclasses.replace(checkpoint, settings=settings, owes_validation=owes_validation)

    def commit_checkpoint(self, verified: Checkpoint, keep: int) -> None:
        """Publish a checkpoint and remove old ones. Every ranking that the run has ever had keeps its best."""
        self._flush_lines()  # after a crash, a checkpoint must not exist without the lines of its steps
        self.checkpoints.commit(verified, keep, self.manifest()["rankings"])

    def amend_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Store the metrics of a validation that was owed, which may make the checkpoint the best."""
        self._flush_lines()
        checkpoint.write_manifest()
        self.checkpoints.link_best(self.manifest()["rankings"])

    def log_file(self, rank: int) -> Path:
        (self.path / "logs").mkdir(parents=True, exist_ok=True)
        return self.path / "logs" / f"rank{rank}.log"

    def lines(self, name: str) -> Iterator[JsonObject]:
        """Yield the records of one of the run's JSONL files, if it exists."""
        with contextlib.suppress(FileNotFoundError), (self.path / name).open("rb") as file:
            for line in file:
                record = parsed_line(line)
                if record is not None:
                    yield record

    def append(self, name: str, step: int, records: Iterable[JsonObject]) -> None:
        """Append records as ASCII, so that a model's text cannot break a line or control a reader's terminal."""
        lines = [json.dumps(to_strict_json({"step": step, **record})) + "\n" for record in records]
        try:
            with (self.path / name).open("a") as file:
                file.write("".join(lines))
        except OSError as error:
            remedy = "; --log.samples sets how many it gets" if name == SAMPLES else ""
            raise RunError(f"could not write to {self.path / name} ({error.strerror}){remedy}") from None

    def add_to_last_metrics(self, name: str, amount: float) -> None:
        """Add to one metric in the last line of metrics.jsonl. On a disk that is full, the line stays as it is."""
        with contextlib.suppress(OSError):
            lines = (self.path / METRICS).read_bytes().splitlines(keepends=True)
            record = parsed_line(lines[-1]) if lines else None
            if record is None:
                return
            record[name] = record.get(name, 0) + amount
            replace_file(self.path / METRICS, b"".join(lines[:-1]) + json.dumps(record).encode() + b"\n")

    def drop_lines_from(self, step: int, names: Iterable[str] = (METRICS, SAMPLES, VAL_SAMPLES, TOKENS)) -> None:
        for name in names:
            if name != TOKENS or (self.path / name).exists():  # many runs have none
                _drop_lines(self.path / name, step)

    def set_models_aside(self, step: int, with_adapter: bool) -> None:
        """Rename the final model of a run that is carried on to `hf.step-N`. It stays until there is a new one."""
        manifest = self.manifest()
        names = [MODEL, _ADAPTER] if with_adapter else [MODEL]
        for name in names:
            if not (self.path / name).exists():
                continue
            stem = f"{name}.step-{manifest.get('model_step') or step:06d}"
            aside = stem
            number = 1
            while (self.path / aside).exists():
                number += 1
                aside = f"{stem}-{number}"
            (self.path / name).rename(self.path / aside)
            self.update_manifest(earlier_models=[*self.manifest().get("earlier_models", []), aside])
        if manifest.get("model_step"):
            self.update_manifest(model_step=None)

    def begin_model(self, is_adapter: bool = False) -> Path:
        """Make an empty folder for the final model, under a temporary name."""
        partial = self.path / f"{_ADAPTER if is_adapter else MODEL}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        return partial

    def commit_model(self, partial: Path, step: int) -> None:
        """Give a complete model's folder its name. hf/ comes last, and replaces the models that were set aside."""
        final = partial.with_suffix("")
        flush_to_disk(*partial.iterdir())
        checksums = {file.relative_to(partial).as_posix(): _checksum(file) for file in _files_below(partial)}
        self.update_manifest(model_files=self.manifest().get("model_files", {}) | {final.name: checksums})
        partial.rename(final)
        if final.name != MODEL:
            return
        earlier_models = self.manifest().get("earlier_models", [])
        self.update_manifest(model_step=step, earlier_models=[])
        for name in earlier_models:
            shutil.rmtree(self.path / Path(name).name, ignore_errors=True)

    def model_files(self) -> list[Path]:
        """List the files that the run wrote into hf/ and adapter/. Refuses one that is no longer what it wrote."""
        manifest = self.manifest()
        if "model_files" not in manifest:
            return migration.list_model_files(self.path, manifest)
        files = []
        for folder, checksums in manifest["model_files"].items():
            for name, checksum in checksums.items():
                file = self.path / folder / name
                if not file.is_file() or _checksum(file) != checksum:
                    raise UsageError(f"{file} has been changed or removed since the run wrote it")
                files.append(file)
        return files

    def _flush_lines(self) -> None:
        flush_to_disk(self.path / METRICS, self.path / SAMPLES, self.path / VAL_SAMPLES)

    def _options_if_stored(self) -> JsonObject:
        return self._options() if (self.path / CONFIG).exists() else {}

    def _options(self) -> JsonObject:
        try:
            return migration.upgrade_options(flatten_options(yaml.safe_load((self.path / CONFIG).read_bytes())))
        except (OSError, AttributeError, yaml.YAMLError) as error:
            raise UsageError(f"--output-dir {self.path}: cannot read its {CONFIG}: {error}") from None


def read_resumed_checkpoint(path: Path) -> Checkpoint:
    """Read the checkpoint from which its run goes on, with its settings."""
    return RunFolder(str(path.parent.parent)).upgrade(Checkpoint.read(path))


def parsed_line(line: bytes) -> JsonObject | None:
    """Parse a line of a JSONL file. Returns None if it is blank, cut short, or not a record of ours."""
    with contextlib.suppress(ValueError, RecursionError):
        record = json.loads(line)
        if isinstance(record, dict) and type(record.get("step")) is int:
            return record
    return None


def _files_below(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _checksum(file: Path) -> str:
    with file.open("rb") as content:
        return f"{file.stat().st_size} {zlib.crc32(content.read(_CHECKED_BYTES)):08x}"


def _drop_lines(path: Path, first_dropped: int) -> None:
    """Drop the lines from this step on, and a last one that a kill has torn. Whatever else lies before them stays."""
    with path.open("a+b") as file:
        file.seek(0)
        size = 0
        ending = b"\n"
        for line in file:
            record = parsed_line(line)
            is_torn = record is None and not line.endswith(b"\n")
            if first_dropped == 0 or is_torn or (record is not None and record["step"] >= first_dropped):
                break
            size += len(line)
            ending = line[-1:]
        file.truncate(size)
        if ending != b"\n":
            file.write(b"\n")
