"""Rows from a file, a Hub dataset or a built-in task."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spmd_rl.config import DataConfig
from spmd_rl.data.tasks import TASKS
from spmd_rl.errors import UsageError

_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_OTHER_FILE_SUFFIXES = (".parquet", ".csv", ".tsv", ".txt", ".gz")
_VALIDATION_SPLITS = ("validation", "test")


@dataclass(frozen=True, slots=True)
class Row:
    index: int  # from 0
    place: str  # how to find it, for messages: "data.jsonl, line 7"
    fields: dict[str, Any]


def read_rows(config: DataConfig, validation: bool = False) -> Iterator[Row]:
    """The training rows, or the validation's."""
    source = (config.val if validation else config.train) or ""
    try:
        for index, (place, fields) in enumerate(_records(source, validation)):
            if not isinstance(fields, dict):
                raise UsageError(f"{source}, {place}: a row must be an object, but this is {fields!r:.60}")
            yield Row(index, f"{source}, {place}", fields)
    except (UsageError, OSError) as error:
        raise UsageError(f"--data.{'val' if validation else 'train'}: {error}") from None


def _records(source: str, validation: bool) -> Iterator[tuple[str, Any]]:
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if path.is_file():
        if suffix in _JSON_SUFFIXES:
            return _json(path)
        if suffix == ".parquet":
            return _numbered(_parquet(path))
        raise UsageError(f"{source} is not a .jsonl, .json or .parquet file")
    if source in TASKS:
        return _numbered(TASKS[source](validation))
    if suffix in _JSON_SUFFIXES + _OTHER_FILE_SUFFIXES:
        raise UsageError(f"there is no file {source}")
    return _numbered(_dataset(source, validation))


def _numbered(records: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    """One array, or one value on each line. The content decides, since either comes under either name."""
    with path.open("rb") as file:
        is_array = file.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
        file.seek(0)
        if is_array:
            yield from _numbered(_parsed(file.read(), path, 1))
            return
        for number, line in enumerate(file, 1):
            if line.strip(b"\xef\xbb\xbf \t\r\n"):
                yield f"line {number}", _parsed(line.rstrip(), path, number)


def _parsed(text: bytes, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = first_line + text.count(b"\n", 0, error.start)
        raise UsageError(f"{path}, line {line}: not UTF-8 text") from None
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UsageError(f"{path}, line {line}: not valid JSON at column {error.colno}: {error.msg}") from None


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        for part in pyarrow.parquet.ParquetFile(path).iter_batches():
            yield from part.to_pylist()
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is not a readable Parquet file: {error}") from None


def _dataset(source: str, validation: bool) -> Iterable[dict[str, Any]]:
    """NAME[:CONFIG][@SPLIT], where NAME is on the Hub or is a folder laid out like a Hub dataset."""
    import datasets

    location, _, split = source.partition("@")
    name, _, config = location.partition(":")
    try:
        if not split and validation:
            splits = datasets.get_dataset_split_names(name, config or None)
            split = next((candidate for candidate in _VALIDATION_SPLITS if candidate in splits), "")
            if not split:
                raise ValueError(f"it has no validation or test split; name one of {splits} as {location}@SPLIT")
        return datasets.load_dataset(name, config or None, split=split or "train")
    except Exception as error:  # `datasets` raises its own, its HTTP library's and the system's
        raise UsageError(
            f"{source} is not a file or a built-in task ({', '.join(TASKS)}), and does not load as a dataset: {error}"
        ) from None
