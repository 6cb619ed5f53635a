"""A run's folder, the format of what is stored in it, and the rules for carrying on in one."""

import contextlib
import dataclasses
import fcntl
import json
import math
import os
import shutil
import socket
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

import spmd_rl
from spmd_rl.config import RunConfig, with_horizon
from spmd_rl.errors import UsageError
from spmd_rl.storage import checkpoints
from spmd_rl.storage.checkpoints import Checkpoint, Checkpoints, check_version, flush_to_disk
from spmd_rl.system.terminal import say

FORMAT_VERSION = 1
EVALUATION = "eval.json"

_MANIFEST, _CONFIG, METRICS, SAMPLES, _MODEL = "run.json", "config.yaml", "metrics.jsonl", "samples.jsonl", "hf"
_CHECKPOINTS, _LOCK = checkpoints.FOLDER, "lock"


@dataclass(frozen=True)
class Start:
    """Where a run takes up its folder."""

    config: RunConfig  # with the horizon of its decay
    checkpoint: Checkpoint | None
    run_id: str  # the same each time it is resumed


class RunFolder:
    """Only the first rank writes here, but for each rank's own log and its part of a checkpoint."""

    def __init__(self, output_dir: str) -> None:
        self.path = Path(output_dir).expanduser()
        self.checkpoints = Checkpoints(self.path / _CHECKPOINTS)

    def check_usable(self, resumable: bool = True) -> None:
        """Refuse a folder in which we could not write, or would overwrite something other than a run to resume."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UsageError(f"--output-dir {self.path}: {nearest} is not a folder that can be written to")
        names = _MANIFEST, _CONFIG, METRICS, SAMPLES, _MODEL, _CHECKPOINTS, EVALUATION
        if (found := [name for name in names if (self.path / name).exists()]) and not (resumable and self._manifest()):
            raise UsageError(f"--output-dir {self.path} already holds {', '.join(found)}; choose another, or remove it")

    def is_finished(self, steps: int) -> bool:
        """Whether hf/ is the model after this many steps."""
        return (self.path / _MODEL).is_dir() and self._manifest().get("model_step") == steps

    def description(self) -> tuple[str, dict[str, Any]]:
        """The run's algorithm, and its options by flag, as far as the folder has them."""
        return self._manifest().get("algorithm", ""), self._stored_options() if (self.path / _CONFIG).exists() else {}

    def lock(self) -> contextlib.AbstractContextManager[object]:
        """Keep other jobs out until the result is closed, or this process ends in any way."""
        self.path.mkdir(parents=True, exist_ok=True)
        file = (self.path / _LOCK).open("a+")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with file:
                file.seek(0)
                raise UsageError(f"--output-dir {self.path} is in use by {file.read().strip()}") from None
        except OSError as error:
            say(f"warning: this file system has no locks ({error.strerror}), so nothing keeps a second job out")
        file.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", file=file, flush=True)
        return file

    def start(self, algorithm: str, config: RunConfig, identity: dict[str, str]) -> Start | None:
        """Under the lock: set the folder back to its newest checkpoint, or to nothing. None if the run is finished.

        `identity` has a fingerprint for each flag whose subject must stay the same throughout a run.
        """
        manifest, checkpoint = self._manifest(), self.checkpoints.newest()
        step, stored = checkpoint.step if checkpoint else 0, {}
        if checkpoint or (self.path / _MODEL).exists() or self._last_step(METRICS):
            stored = self._stored_options()
            self._check_same_run(manifest, algorithm, identity)
            if self.is_finished(config.steps) and step <= config.steps:
                return None
            self._check_resumable(config, step)
        else:
            manifest = {}
        config = with_horizon(config, stored.get("--optim.decay-updates") if step else None)
        for flag, value in _by_flag(dataclasses.asdict(config)).items():
            if stored.get(flag, value) != value:
                say(f"changed   {flag} from {stored[flag]} to {value}")

        manifest = {"run_id": uuid.uuid4().hex} | manifest | {"algorithm": algorithm, "identity": identity}
        self._write_manifest(manifest)
        self._replace(_CONFIG, yaml.safe_dump(dataclasses.asdict(config), sort_keys=False))
        for name in (METRICS, SAMPLES):
            (self.path / name).touch()
            os.truncate(self.path / name, sum(size for at, size in self._lines(name) if at <= step) if step else 0)
        self.checkpoints.prune(config.checkpoint)
        return Start(config, checkpoint, manifest["run_id"])

    def log_file(self, rank: int) -> Path:
        (self.path / "logs").mkdir(parents=True, exist_ok=True)
        return self.path / "logs" / f"rank{rank}.log"

    def add_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self._append(METRICS, step, [metrics])

    def add_samples(self, step: int, samples: Iterable[dict[str, Any]]) -> None:
        self._append(SAMPLES, step, samples)

    def flush(self) -> None:
        """Before a checkpoint, which must not outlive the lines of its steps."""
        flush_to_disk(self.path / METRICS, self.path / SAMPLES)

    def begin_model(self) -> Path:
        """An empty folder to write the final model into."""
        partial = self.path / f"{_MODEL}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        return partial

    def commit_model(self, partial: Path, step: int) -> None:
        """The folder takes the name hf/ now that it is whole, from the model of an earlier step if there is one."""
        final, old = self.path / _MODEL, self.path / f"{_MODEL}.old"
        flush_to_disk(*partial.iterdir())
        shutil.rmtree(old, ignore_errors=True)
        if final.exists():
            final.rename(old)
        partial.rename(final)
        self._write_manifest(self._manifest() | {"model_step": step})
        shutil.rmtree(old, ignore_errors=True)

    def _check_same_run(self, manifest: dict[str, Any], algorithm: str, identity: dict[str, str]) -> None:
        was = manifest.get("identity", {})
        others = [flag for flag, fingerprint in identity.items() if was.get(flag, fingerprint) != fingerprint]
        if others := ["algorithm"] * (manifest["algorithm"] != algorithm) + others:
            raise UsageError(
                f"--output-dir {self.path} already holds a run with another {' and '.join(others)} "
                f"(see its {_CONFIG}); choose another folder, or remove it"
            )

    def _check_resumable(self, config: RunConfig, step: int) -> None:
        if step > config.steps:
            raise UsageError(f"--steps {config.steps}, but {self.path} has a checkpoint of step {step} already")
        if (self.path / _MODEL).exists() and step < self._manifest().get("model_step", 0 if step else 1):
            raise UsageError(
                f"--output-dir {self.path} already holds a finished run, without the checkpoint to carry it on from; "
                f"choose another folder, with --model.name {self.path / _MODEL} to start from its model"
            )

    def _manifest(self) -> dict[str, Any]:
        """Empty unless this is a run's folder."""
        try:
            manifest = json.loads((self.path / _MANIFEST).read_bytes())
        except (OSError, ValueError):
            return {}
        if not (isinstance(manifest, dict) and {"spmd_rl", "format_version"} <= manifest.keys()):
            return {}
        check_version(self.path, manifest, FORMAT_VERSION)
        return manifest

    def _write_manifest(self, manifest: dict[str, Any]) -> None:
        versions = {"format_version": FORMAT_VERSION, "spmd_rl": spmd_rl.__version__}
        self._replace(_MANIFEST, json.dumps(manifest | versions, sort_keys=True) + "\n")

    def _stored_options(self) -> dict[str, Any]:
        try:
            return _by_flag(yaml.safe_load((self.path / _CONFIG).read_bytes()))
        except (OSError, AttributeError, yaml.YAMLError) as error:
            raise UsageError(f"--output-dir {self.path}: cannot read its {_CONFIG}: {error}") from None

    def _replace(self, name: str, text: str) -> None:
        partial = self.path / f"{name}.partial"
        partial.write_text(text)
        flush_to_disk(partial)
        partial.replace(self.path / name)

    def _lines(self, name: str) -> Iterator[tuple[int, int]]:
        """Each line's step and size, up to one that a kill has torn."""
        with contextlib.suppress(FileNotFoundError, ValueError), (self.path / name).open("rb") as file:
            yield from ((json.loads(line)["step"], len(line)) for line in file if line.endswith(b"\n"))

    def _last_step(self, name: str) -> int:
        return max((step for step, _ in self._lines(name)), default=0)

    def _append(self, name: str, step: int, records: Iterable[dict[str, Any]]) -> None:
        # ASCII with escapes: a model's text cannot break a line, nor command the terminal of someone who cats it.
        lines = [json.dumps(strict({"step": step, **record})) + "\n" for record in records]
        with (self.path / name).open("a") as file:
            file.write("".join(lines))


def strict(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _by_flag(options: dict[str, Any], prefix: str = "--") -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for name, value in options.items():
        flag = prefix + name.replace("_", "-")
        if isinstance(value, dict):
            flags |= _by_flag(value, flag + ".")
        else:
            flags[flag] = list(value) if isinstance(value, tuple) else value
    return flags
