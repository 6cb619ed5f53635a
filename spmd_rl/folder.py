"""A run's folder, and the format of what is stored in it."""

import contextlib
import dataclasses
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

import spmd_rl
from spmd_rl.config import RunConfig
from spmd_rl.errors import UsageError

FORMAT_VERSION = 1

_MANIFEST, _CONFIG, _METRICS, _SAMPLES, _MODEL = "run.json", "config.yaml", "metrics.jsonl", "samples.jsonl", "hf"


class RunFolder:
    """Only the first rank writes here, but for each rank's own log."""

    def __init__(self, output_dir: str) -> None:
        self.path = Path(output_dir).expanduser()

    def check_usable(self) -> None:
        """Refuse a folder in which we could not write, or would overwrite something of value."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UsageError(f"--output-dir {self.path}: {nearest} is not a folder that can be written to")
        found = [name for name in (_MANIFEST, _CONFIG, _METRICS, _SAMPLES, _MODEL) if (self.path / name).exists()]
        if found and not self._is_false_start():
            raise UsageError(f"--output-dir {self.path} already holds {', '.join(found)}; choose another, or remove it")

    def start(self, algorithm: str, config: RunConfig) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        manifest = {"format_version": FORMAT_VERSION, "algorithm": algorithm, "spmd_rl": spmd_rl.__version__}
        (self.path / _MANIFEST).write_text(json.dumps(manifest) + "\n")
        (self.path / _CONFIG).write_text(yaml.safe_dump(dataclasses.asdict(config), sort_keys=False))
        for name in (_METRICS, _SAMPLES):
            (self.path / name).write_text("")

    def log_file(self, rank: int) -> Path:
        (self.path / "logs").mkdir(parents=True, exist_ok=True)
        return self.path / "logs" / f"rank{rank}.log"

    def add_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self._append(_METRICS, step, [metrics])

    def add_samples(self, step: int, samples: Iterable[dict[str, Any]]) -> None:
        self._append(_SAMPLES, step, samples)

    @contextlib.contextmanager
    def final_model(self, is_writer: bool) -> Iterator[Path]:
        """A folder to write the model into. It takes the name hf/ only once it is whole."""
        partial = self.path / f"{_MODEL}.partial"
        if is_writer:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
        yield partial
        if is_writer:
            partial.rename(self.path / _MODEL)

    def _is_false_start(self) -> bool:
        """Whether this is our own folder, of a run that ended before its first step."""
        try:
            is_ours = "spmd_rl" in json.loads((self.path / _MANIFEST).read_bytes())
            lines = (self.path / _METRICS).read_bytes().splitlines() if (self.path / _METRICS).exists() else []
            return is_ours and not (self.path / _MODEL).exists() and all(json.loads(x)["step"] == 0 for x in lines)
        except (OSError, ValueError, LookupError, TypeError):
            return False

    def _append(self, name: str, step: int, records: Iterable[dict[str, Any]]) -> None:
        # ASCII with escapes: a model's text cannot break a line, nor command the terminal of someone who cats it.
        lines = [json.dumps(_strict({"step": step, **record})) + "\n" for record in records]
        with (self.path / name).open("a") as file:
            file.write("".join(lines))


def _strict(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
