"""Rows from Python objects, as copies made of plain values. The caller's own objects are never changed."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from spmd_rl.config.limits import NESTING, TOO_DEEP
from spmd_rl.data.chat import Malformed, Value
from spmd_rl.data.fields import Fields
from spmd_rl.data.picture_files import is_address, is_decoded

type Source = Any  # rows as a program gives them. Their libraries are not imported, so each is told by its methods

PROMPTS_AS_ROWS = 'make each prompt a row: [{"question": text}, ...], or [{"prompt": messages}, ...] for chats'
_PLAIN_TYPES = (str, int, float, bool, type(None))
_MISSING_TYPES = ("NAType", "NaTType")  # pandas's


@dataclass(slots=True)
class PythonRow:
    record: object  # what the run reads
    original: object  # what iterating over the source gives, if that is a row; see `copy_for_fingerprint`


def iterate_rows(source: Source, is_unused: Callable[[str], bool] = lambda column: False) -> Iterator[PythonRow]:
    """Iterate over the rows of a list, a `datasets.Dataset`, or a table of Arrow, Polars or pandas."""
    if hasattr(source, "cast_column"):
        yield from _iterate_dataset(_without_decoding_pictures(source, is_unused))
        return
    table_records = _table_records(source)
    if table_records is not None:
        for record in table_records:
            yield PythonRow(record, original=None)
        return
    records = source
    if not isinstance(source, Iterable):
        records = (source[index] for index in range(len(source)))  # as torch's data sets are read
    for record in records:
        yield PythonRow(record, original=record)


def is_table(source: Source) -> bool:
    """Tell whether each column has one type, as in a `datasets.Dataset` and in Arrow, Polars and pandas."""
    return any(hasattr(source, method) for method in ("cast_column", "iter_rows", "to_pylist", "itertuples"))


def copy_row(record: object) -> Fields:
    if not isinstance(record, Mapping):
        raise Malformed(
            f"a row must be a mapping, but this is the {type(record).__name__} {record!r:.60}; {PROMPTS_AS_ROWS}"
        )
    if record.keys() == {"role", "content"}:
        raise Malformed(f"this is a message of a chat, and not a row; {PROMPTS_AS_ROWS}")
    return {str(name): _copy(value, 2) for name, value in record.items()}


def copy_for_fingerprint(original: object) -> Fields | None:
    """Copy a row without converting its values. Returns None if `copy_row` gives the same, or if it is no dict.

    Stored runs have the fingerprint of the values as the program gave them, where `np.int64(1)` counts as the text "1".
    """
    if not isinstance(original, dict) or _is_plain(original):
        return None
    row = {}
    for name, value in original.items():
        if is_decoded(value) or _can_test_for_nan(value):
            row[str(name)] = _copy_containers(value)
        else:  # it cannot be read as it is, so no stored run has it
            row[str(name)] = _copy(value, 2)
    return row


def _copy(value: Value, depth: int) -> Value:
    """Copy a value. NumPy's arrays and scalars become lists and numbers, and pandas's missing values become None."""
    if type(value) in _PLAIN_TYPES:
        return value
    if depth > NESTING:
        raise Malformed(TOO_DEEP)
    if isinstance(value, Mapping):
        return {key: _nan_as_none(_copy(item, depth + 1)) for key, item in value.items()}
    is_chat = isinstance(value, tuple) and value and isinstance(value[0], Mapping)
    if isinstance(value, list) or is_chat:
        return [_copy(item, depth + 1) for item in value]
    if hasattr(value, "tolist"):
        return _copy(value.tolist(), depth)
    if type(value).__name__ in _MISSING_TYPES:
        return None
    return value


def _nan_as_none(value: Value) -> Value:
    if isinstance(value, float) and math.isnan(value):
        return None
    return value


def _is_plain(value: Value) -> bool:
    """Tell whether a value has only JSON's own types, and no NaN, so that `_copy` changes nothing in it."""
    if type(value) is dict:
        return all(_is_plain(item) for item in value.values())
    if type(value) is list:
        return all(_is_plain(item) for item in value)
    return type(value) in _PLAIN_TYPES and value == value


def _copy_containers(value: Value) -> Value:
    if isinstance(value, dict):
        return {key: _copy_containers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copy_containers(item) for item in value]
    return value


def _can_test_for_nan(value: Value) -> bool:
    try:
        bool(value != value)
    except (ValueError, TypeError, RuntimeError):  # an array, pandas's NA, a tensor
        return False
    return True


def _table_records(source: Source) -> Iterable[object] | None:
    """Return the rows of a table, or None if the source is no table."""
    if hasattr(source, "iter_rows"):  # Polars
        return source.iter_rows(named=True)
    if hasattr(source, "to_pylist"):  # Arrow
        _check_unique(getattr(source, "column_names", []))
        return source.to_pylist(maps_as_pydicts="strict")
    if hasattr(source, "itertuples"):  # pandas
        _check_unique(list(source.columns))
        return source.to_dict("records")
    return None


def _without_decoding_pictures(dataset: Source, is_unused: Callable[[str], bool]) -> Source:
    """`datasets` would decode every picture, and fetch one whose path is an address.

    A transform expects decoded pictures, and so does code that reads an unused column. They get those that are local.
    """
    has_transform = dataset.format["type"] == "custom"
    for name, feature in dataset.features.items():
        undecoded = copy.deepcopy(feature)
        _turn_off_decoding(undecoded)
        if undecoded == feature:
            continue
        as_stored = copy.deepcopy(dataset)  # which shares the table. `cast_column` would write all pictures again
        as_stored.info.features[name] = undecoded
        if has_transform or is_unused(name):
            rows = as_stored.with_format(None, columns=[name])
            number = next((number for number, row in enumerate(rows, 1) if _has_address(row)), None)
            if number is None:
                continue
            if has_transform:
                raise Malformed(f"row {number}: a picture of `{name}` is at a network address, and nothing is fetched")
        dataset = as_stored
    return dataset


def _has_address(value: Value) -> bool:
    """Tell whether any stored picture within it is only an address. One within a local archive is `zip://a::b.zip`."""
    if isinstance(value, list):
        return any(_has_address(item) for item in value)
    if not isinstance(value, dict):
        return False
    if value.keys() == {"bytes", "path"} and value["bytes"] is None:
        return is_address(str(value["path"]).rpartition("::")[2])
    return any(_has_address(item) for item in value.values())


def _turn_off_decoding(feature: Source) -> None:
    if type(feature).__name__ == "Image":
        feature.decode = False
    elif hasattr(feature, "feature"):  # a list's
        _turn_off_decoding(feature.feature)
    elif isinstance(feature, dict):
        for inner in feature.values():
            _turn_off_decoding(inner)


def _iterate_dataset(dataset: Source) -> Iterator[PythonRow]:
    for name, feature in dataset.features.items():
        if type(feature).__name__ in ("Audio", "Video"):  # their decoders may not be installed
            dataset = dataset.cast_column(name, replace(feature, decode=False))
    output_format = dataset.format["type"]
    if output_format in (None, "custom"):
        for record in dataset:
            yield PythonRow(record, original=record)
    elif output_format in ("arrow", "pandas", "polars"):  # in which a row would come as a table
        for record in dataset.with_format(None):
            yield PythonRow(record, original=None)
    else:  # in which its values come as arrays or tensors
        for record, original in zip(dataset.with_format(None), dataset, strict=True):
            yield PythonRow(record, original)


def _check_unique(names: list[object]) -> None:
    if len(set(names)) < len(names):
        raise Malformed(f"it has two columns of one name: {', '.join(map(str, names)):.500}")
