"""Rows from files, a Hub dataset or a built-in task."""

import glob
import gzip
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet

from spmd_rl.config import DataConfig
from spmd_rl.config.objects import ObjectName
from spmd_rl.data.chat import Malformed, Value
from spmd_rl.data.csv_files import csv_records
from spmd_rl.data.fields import UNUSED, ColumnNames, Fields, Spellings
from spmd_rl.data.pandas_forms import undo_column_types
from spmd_rl.data.picture_files import PictureFile
from spmd_rl.data.python_rows import PROMPTS_AS_ROWS, Source, copy_for_fingerprint, copy_row, is_table, iterate_rows
from spmd_rl.data.tasks import TASKS
from spmd_rl.data.text_files import BinaryFile, BrokenFile, Record, json_records, open_as_text
from spmd_rl.errors import UsageError
from spmd_rl.storage.lfs import refuse_lfs_pointer
from spmd_rl.system.terminal import note, progress

_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".txt": "\t"}  # a spreadsheet saves "Unicode text" as .txt
_FILE_SUFFIXES = (*_JSON_SUFFIXES, *_DELIMITERS, ".parquet", ".gz", ".xlsx")
_VALIDATION_SPLITS = ("validation", "test")
_PARQUET_BATCH_ROWS = 256
_PARQUET_BUFFER_BYTES = 2**20  # without one, all of a row group is read at once, and that may be the whole file
_ROWS_BETWEEN_REPORTS = 64
_HUB_NAME = re.compile(r"([\w.-]+(:[^@\s]+)?|[\w.-]+/[\w.-]+(:[^@]+)?)(@.*)?")
_TRAILING_SUFFIXES = re.compile(f"({'|'.join(re.escape(suffix) for suffix in _FILE_SUFFIXES)})+$", re.IGNORECASE)

# The first bytes of some kinds of file.
_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_JSON_START = re.compile(rb'[\s\[]*\{\s*"')
_BOMS_AND_PADDING = b"\0\xef\xbb\xbf\xfe\xff"  # without these, UTF-16 and UTF-32 begin as ASCII does

type Report = Callable[[float], None]  # is told the share that has been read
type RowTuple = tuple[int, str, Fields, Spellings, str, tuple[str, ...], str, tuple[PictureFile, ...]]


@dataclass(slots=True)  # a frozen one takes four times as long to make, here and in the rows' other forms
class Row:
    index: int  # from 0, within its source
    place: str  # how to find it, for messages: "data.jsonl, line 7"
    fields: Fields
    spellings: Spellings = ()
    source: str = ""  # its name, if there are several
    typed_names: tuple[str, ...] = ()  # of the fields in which another row's 2.5 may have made a 3 into 3.0
    folder: str = ""  # of its file, to which its pictures' paths are relative
    pictures: tuple[PictureFile, ...] = ()  # once `read_pictures` has read them
    unconverted: Fields | None = None  # of a row from Python: its fields with NumPy's values, if it has such

    @property
    def fingerprinted_fields(self) -> Fields:
        return self.fields if self.unconverted is None else self.unconverted

    @property
    def shown_fields(self) -> Fields:
        """The fields from which the model's text is made. Reward functions get `fields`, as they are stored."""
        if not self.typed_names:
            return self.fields
        return self.fields | {name: undo_column_types(self.fields[name]) for name in self.typed_names}

    def as_tuple(self) -> RowTuple:
        """Return the constructor's arguments but `unconverted`. They pickle several times as quickly as the row."""
        return (
            self.index,
            self.place,
            self.fields,
            self.spellings,
            self.source,
            self.typed_names,
            self.folder,
            self.pictures,
        )


@dataclass(slots=True)
class _StoredRow:
    """A row as its source has it."""

    place: str
    value: Value
    has_empty_keys: bool  # its format gives every object the keys of all, as Parquet does
    has_typed_columns: bool  # all rows have one type at each place, as in Parquet
    unconverted: Fields | None = None
    folder: str = ""


def named_sources(config: DataConfig, validation: bool) -> dict[str, str]:
    """Return the sources by name: a file's name without its suffixes, if that is unique. A single source has ""."""
    flag = _flag_of(validation)
    sources = config.sources(validation)
    for source in sources:
        if _is_prose(source):
            raise UsageError(
                f"{flag}: {source!r:.80} is not a file, a folder or a dataset's "
                f"name. If you meant a list of prompts, {PROMPTS_AS_ROWS}"
            )
    if len(sources) == 1:
        return {"": sources[0]}

    stems = [_TRAILING_SUFFIXES.sub("", Path(source).name) for source in sources]
    by_name = {}
    for stem, source in zip(stems, sources, strict=True):
        is_unique = stems.count(stem) == 1 and stem != "*"
        name = stem if is_unique else str(source)
        if name in by_name:
            raise UsageError(f"{flag} names a source twice; see --data.weights")
        by_name[name] = source
    return by_name


def read_rows(config: DataConfig, validation: bool = False) -> Iterator[Row]:
    """Yield the training rows, or the validation's, one source after another."""
    flag = _flag_of(validation)
    place = ""
    for name, source in named_sources(config, validation).items():
        column_names = ColumnNames(config.columns)
        try:
            with progress(f"reading {flag}") as report:
                for index, stored in enumerate(_read_source(source, config, validation, column_names, report)):
                    place = stored.place
                    fields, spellings = column_names.read_fields(stored.value, stored.has_empty_keys)
                    row = Row(index, place, fields, spellings, name, folder=stored.folder)
                    if stored.has_typed_columns:
                        row.typed_names = column_names.list_shown_numeric(stored.value)
                    if stored.unconverted is not None:
                        row.unconverted, _ = column_names.read_fields(stored.unconverted, stored.has_empty_keys)
                    yield row
        except Malformed as error:
            raise UsageError(f"{flag}: {place}: {error}") from None
        except UsageError as error:
            raise UsageError(f"{flag}: {error}") from None


def _flag_of(validation: bool) -> str:
    return "--data.val" if validation else "--data.train"


def _is_prose(source: str) -> bool:
    """Tell whether the text names no source, and does not look as if it were meant to."""
    if isinstance(source, ObjectName) or _HUB_NAME.fullmatch(source):
        return False
    if source.startswith((".", "/", "~")) or source.lower().endswith(_FILE_SUFFIXES):
        return False
    if not re.search(r"\s", source) and ("/" in source or source.endswith("*")):
        return False
    location = re.split("[:@]", source)[0]
    exists = os.path.exists(source) or os.path.isdir(location)  # noqa: PTH110, PTH112  # Path raises on a long name
    return not exists and not glob.glob(source, recursive=True)  # noqa: PTH207


def _read_source(
    source: str, config: DataConfig, validation: bool, column_names: ColumnNames, report: Report
) -> Iterator[_StoredRow]:
    if isinstance(source, ObjectName):
        return _read_objects(source, source.value, column_names, report)
    path = Path(source).expanduser()
    if path.is_file():
        return _read_files([path], config, column_names, report)
    if source in TASKS:
        return _read_objects(source, TASKS[source](validation), column_names, report)
    if re.search(r"[*?[]", source.partition("@")[0]) and not path.exists():  # a split may be train[:100]
        paths = [Path(name) for name in glob.glob(str(path), recursive=True) if Path(name).is_file()]  # noqa: PTH207
        if not paths:
            raise UsageError(f"no file matches {source}")
        return _read_files(sorted(paths, key=_natural_sort_key), config, column_names, report)
    if path.suffix.lower() in _FILE_SUFFIXES or (source.startswith((".", "/", "~")) and not _names_folder(source)):
        raise UsageError(f"there is no file {source}")
    folder = re.split("[:@]", str(path))[0] if _names_folder(source) else ""
    return _read_objects(source, _load_dataset(source, validation), column_names, report, folder)


def _names_folder(source: str) -> bool:
    """Tell whether the NAME of NAME[:CONFIG][@SPLIT] is a local folder."""
    return Path(re.split("[:@]", source)[0]).expanduser().is_dir()


def _natural_sort_key(path: Path) -> list[str | int]:
    """Sort part-2 before part-10."""
    parts = re.split(r"(\d+)", str(path))
    return [int(part) if part.isdecimal() else part for part in parts]


def _read_objects(
    name: str, rows: Source, column_names: ColumnNames, report: Report, folder: str = ""
) -> Iterator[_StoredRow]:
    def is_unused(column: str) -> bool:
        return column_names.translate(column).startswith(UNUSED)

    place = name
    is_typed = is_table(rows)
    try:
        for number, row in enumerate(iterate_rows(rows, is_unused), 1):
            place = f"{name}, row {number}"
            report(number / len(rows))
            value = copy_row(row.record)  # which refuses a row that is nested too deeply
            unconverted = copy_for_fingerprint(row.original)
            yield _StoredRow(
                place, value, has_empty_keys=True, has_typed_columns=is_typed, unconverted=unconverted, folder=folder
            )
    except Malformed as error:
        raise UsageError(f"{place}: {error}") from None


def _read_files(
    paths: list[Path], config: DataConfig, column_names: ColumnNames, report: Report
) -> Iterator[_StoredRow]:
    for files_done, path in enumerate(paths):
        skipped: Counter[str] = Counter()
        folder = str(path.parent)
        try:
            with path.open("rb") as raw:
                size = max(path.stat().st_size, 1)
                file: BinaryFile = raw
                if raw.peek(2).startswith(_GZIP):
                    file = gzip.GzipFile(fileobj=raw)
                is_parquet, records = _open_records(path, file, config, column_names, skipped)
                for count, (place, value) in enumerate(records):
                    if count % _ROWS_BETWEEN_REPORTS == 0 and not raw.closed:
                        report((files_done + raw.tell() / size) / len(paths))
                    yield _StoredRow(
                        f"{path}, {place}",
                        value,
                        has_empty_keys=is_parquet,
                        has_typed_columns=is_parquet,
                        folder=folder,
                    )
        except BrokenFile as error:
            raise UsageError(f"{path}, {error}") from None
        except (OSError, EOFError, UnicodeError, zlib.error) as error:
            raise UsageError(f"{path} cannot be read to its end: {error}") from None
        for reason, count in skipped.items():
            note(f"note: {path}: passed over {count} line(s) {reason}")


def _open_records(
    path: Path, file: BinaryFile, config: DataConfig, column_names: ColumnNames, skipped: Counter[str]
) -> tuple[bool, Iterator[Record]]:
    """Choose a reader by the file's first bytes and its suffix. Returns whether it is Parquet, and its records."""
    head = file.peek(256)[:256]
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    refuse_lfs_pointer(path)
    if head.startswith(_WORKBOOKS):
        raise UsageError(f"{path} is a workbook or a ZIP archive; save or unpack it as CSV")
    if head.startswith(_PARQUET) or suffix == ".parquet":
        return True, _parquet_records(path, file)
    text = open_as_text(file, config.encoding)
    if suffix in _JSON_SUFFIXES or _JSON_START.match(head.translate(None, _BOMS_AND_PADDING)):
        return False, json_records(text)
    if suffix in _DELIMITERS:
        return False, csv_records(text, _DELIMITERS[suffix], column_names, config.decimal_comma, skipped)
    raise UsageError(f"{path} is not a .jsonl, .json, .parquet, .csv or .tsv file")


def _parquet_records(path: Path, file: BinaryFile) -> Iterator[Record]:
    number = 0
    try:
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
        for batch in parquet.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False):
            if len(set(batch.schema.names)) < batch.num_columns:
                raise UsageError(f"{path} has two columns of one name: {', '.join(batch.schema.names)}")
            for row in batch.to_pylist(maps_as_pydicts="strict"):
                number += 1
                yield f"row {number}", row
    except (pyarrow.ArrowException, KeyError) as error:
        raise UsageError(f"{path} is not a readable Parquet file: {error}") from None


def _load_dataset(source: str, validation: bool) -> Source:
    """Load NAME[:CONFIG][@SPLIT], where NAME is on the Hub or is a folder laid out like a Hub dataset."""
    import datasets  # noqa: PLC0415  # takes seconds, and most runs read files

    location, _, split = source.partition("@")
    name, _, subset = location.partition(":")
    if _names_folder(name):
        name = str(Path(name).expanduser())
    try:
        if Path(name, "state.json").is_file() and Path(name, "dataset_info.json").is_file():
            if split or subset:
                raise ValueError("`save_to_disk` has written one split there, so name the folder alone")
            return datasets.load_from_disk(name)
        if not split and validation:
            splits = datasets.get_dataset_split_names(name, subset or None)
            usable = [candidate for candidate in _VALIDATION_SPLITS if candidate in splits]
            if not usable:
                raise ValueError(f"it has no validation or test split; name one of {splits} as {location}@SPLIT")
            split = usable[0]
        return datasets.load_dataset(name, subset or None, split=split or "train")
    except Exception as error:  # `datasets` raises its own, its HTTP library's and the system's
        raise UsageError(
            f"{source} is not a file or a built-in task ({', '.join(TASKS)}), and does not load as a dataset: {error}"
        ) from None
