"""What all stored files have in common: a version, strict JSON, and a name only once they are whole."""

import math
import os
from pathlib import Path
from typing import Any

from spmd_rl.errors import UsageError
from spmd_rl.version import __version__


def stamp(version: int) -> dict[str, Any]:
    return {"format_version": version, "spmd_rl": __version__}


def check_version(path: Path, stored: dict[str, object], known: int) -> None:
    if stored["format_version"] not in range(1, known + 1):
        raise UsageError(
            f"{path} has format version {stored['format_version']}, from spmd_rl {stored.get('spmd_rl')}; "
            f"this is spmd_rl {__version__}, which reads up to version {known}"
        )


def flush_to_disk(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def strict(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def replace_file(file: Path, text: str) -> None:
    partial = file.with_name(f"{file.name}.partial-{os.getpid()}")
    try:
        partial.write_text(text, "utf-8")
        flush_to_disk(partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
