"""Gives a stored row's fields the names that the row formats know, and parses those that were stored as text."""

import functools
import json
import re
import shlex
from collections.abc import Iterable

from spmd_rl.config.limits import COLUMNS, NESTING, ROW_CHARACTERS, ROW_TOO_LARGE, TOO_DEEP
from spmd_rl.data.chat import Malformed, Value
from spmd_rl.data.pandas_forms import parse_notation
from spmd_rl.data.picture_files import is_decoded

type Fields = dict[str, Value]  # a row's, by our names
type Spellings = tuple[tuple[str, str], ...]  # of each renamed field: its name in the file, and ours

GYM = "responses_create_params"  # NeMo Gym's request
QUESTIONS = ("question", "problem", "instruction")
PROMPTS = (GYM, "prompt", "context", "messages", "conversations", *QUESTIONS, "text")
ANSWERS = ("answer", "solution", "ground_truth", "expected_answer", "output")
_OBJECTS = {GYM, "reward_model", "extra_info", "agent_ref"}
_STRUCTURED = {*_OBJECTS, "messages", "conversations", "completions", "history", "tools"}
_TEXT_OR_CHAT = {"prompt", "context", "completion", "chosen", "rejected"}
_PLAIN = {"response", "label", "input", "system", "enable_thinking", "data_source", "ability"}
KNOWN = {*PROMPTS, *ANSWERS, *_STRUCTURED, *_TEXT_OR_CHAT, *_PLAIN}
_SHOWN = (KNOWN - {"reward_model", "extra_info"}) | {"choices", "options", "functions"}
UNUSED = "unused"  # a column that --data.columns gives a name with this beginning is not for the model
_INNER_NAMES = {"ground_truth", "style", "rank", "completion", "input", "tools", "instructions"}
_CHAT = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt|system)["']""", re.IGNORECASE)


class ColumnNames:
    """Translates the column names of one source into ours. `columns` are the values of --data.columns."""

    def __init__(self, columns: Iterable[str] = ()) -> None:
        self._chosen: dict[str, str] = {}  # our names by the file's, both normalized
        self._required: list[str] = []  # the file's names that every row must have
        for column in columns:
            ours, in_file = column.split("=", 1)
            self._chosen[normalize_name(in_file)] = normalize_name(ours)
            if not normalize_name(ours).startswith(UNUSED):
                self._required.append(in_file)
        self._translate_cached = functools.lru_cache(64)(self._translate_all)

    def translate(self, name: str) -> str:
        """Return our name for a column, or its own if we have none."""
        normalized = normalize_name(name)
        if self._chosen.get(normalized):
            return self._chosen[normalized]
        return normalized if normalized.partition(".")[0] in KNOWN else name

    def count_known(self, cells: list[str]) -> int:
        """Count the cells of a line that name fields. Returns 0 for a line that names no prompt, so is no header."""
        names = {self.translate(cell) for cell in cells}
        if names.isdisjoint({*PROMPTS, "chosen"}):
            return 0
        return len(names & {*KNOWN, *self._chosen.values()})

    def read_fields(self, stored: Value, has_empty_keys: bool = False) -> tuple[Fields, Spellings]:
        """Return a stored row's fields under our names, and which were renamed.

        With `has_empty_keys`, the format has given every object the keys of all, so those with no value are removed.
        """
        if not isinstance(stored, dict):
            raise Malformed(f"a row must be an object, but this is {stored!r:.60}")
        if len(stored) > COLUMNS:
            raise Malformed(f"it has {len(stored):,} columns, and the limit is {COLUMNS:,}")
        names, spellings = self._translate_cached(tuple(stored))
        fields: Fields = {}
        for name, value in zip(names, stored.values(), strict=True):
            outer, dot, inner = name.partition(".")
            if dot and outer in _OBJECTS and outer not in names:  # a table's flattened object
                fields.setdefault(outer, {})[inner] = value
            elif not is_decoded(value) and value != value:  # NaN or NaT, which pandas writes for a missing value
                fields[name] = None
            else:
                fields[name] = _restore_structure(name, value)
        if _measure_and_prune(fields, 1, has_empty_keys) > ROW_CHARACTERS:
            raise Malformed(ROW_TOO_LARGE)
        return fields, spellings

    def list_shown_numeric(self, stored: Fields) -> tuple[str, ...]:
        """Name the fields for the model that may hold floats, as far as the row does not store them as text."""
        names, _ = self._translate_cached(tuple(stored))
        columns = zip(names, stored.values(), strict=True)
        return tuple(name for name, value in columns if name in _SHOWN and isinstance(value, float | list | dict))

    def _translate_all(self, stored_names: tuple[str, ...]) -> tuple[list[str], Spellings]:
        present = {normalize_name(name) for name in stored_names}
        for name in self._required:
            if normalize_name(name) not in present:
                raise Malformed(f"--data.columns names `{name}`, but the fields are: {', '.join(stored_names):.500}")

        displaced = self._displaced_names()
        names: list[str] = []
        for stored_name in stored_names:
            name = self.translate(stored_name)
            if normalize_name(stored_name) not in self._chosen:
                if name in displaced:
                    name = f"_{stored_name}"
                elif name in stored_names:  # another column has exactly that name
                    name = stored_name
            if name in names:
                rival = stored_names[names.index(name)]
                raise Malformed(f"`{rival}` and `{stored_name}` both mean `{name}`; rename one")
            names.append(name)
        spellings = tuple((old, new) for old, new in zip(stored_names, names, strict=True) if old != new)
        return names, spellings

    def _displaced_names(self) -> set[str]:
        """Return the names that must give way to --data.columns: a chosen prompt or answer replaces all others."""
        chosen = set(self._chosen.values())
        displaced = set(chosen)
        for rivals in (PROMPTS, (*ANSWERS, "reward_model")):
            if not chosen.isdisjoint(rivals):
                displaced.update(rivals)
        return displaced


def parse_structure(name: str, text: str) -> Value:
    """Parse JSON, or what pandas writes into a CSV file."""
    if len(text) > ROW_CHARACTERS:
        raise Malformed(ROW_TOO_LARGE)
    try:
        return json.loads(text)
    except ValueError as error:
        cause = str(error)
    except RecursionError:
        cause = TOO_DEEP
    try:
        return parse_notation(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise Malformed(f"`{name}` begins like a list or an object, but is not valid JSON: {cause}") from None


def is_filled(fields: Fields, name: str) -> bool:
    """Tell whether the row has a value for this field. A table gives an empty one to rows that have none."""
    return name in fields and fields[name] not in (None, "", [])


def first_filled(fields: Fields, *names: str) -> str | None:
    for name in names:
        if is_filled(fields, name):
            return name
    return None


def read_text(value: object, name: str) -> str:
    """Read text or a number."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise Malformed(f"`{name}` must be text, not {value!r:.80}")
    return str(value)


def advise_renaming(names: list[str]) -> str:
    """Return the flag that keeps these columns from the model."""
    renames = [shlex.quote(f"{UNUSED}{number or ''}={name}") for number, name in enumerate(names)]
    return f"--data.columns {' '.join(renames)}"


def normalize_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _restore_structure(name: str, value: Value) -> Value:
    """Parse a list or an object that was stored as text, and normalize the keys that we read in it."""
    if isinstance(value, str):
        is_chat = name in _TEXT_OR_CHAT and _CHAT.match(value) and _SPEAKER.search(value)
        if is_chat or (name in _STRUCTURED and value.lstrip().startswith(("[", "{"))):
            value = parse_structure(name, value.strip())
    if name not in ("reward_model", "completions", "responses_create_params"):
        return value
    if isinstance(value, list):
        return [_normalize_inner_keys(item) for item in value]
    return _normalize_inner_keys(value)


def _normalize_inner_keys(value: Value) -> Value:
    if not isinstance(value, dict):
        return value
    result = {}
    for key, item in value.items():
        normalized = normalize_name(str(key))
        result[normalized if normalized in _INNER_NAMES else key] = item
    return result


def _measure_and_prune(value: Fields | list[Value], depth: int, drop_empty: bool) -> int:
    """Return about how many characters it has. With `drop_empty`, delete the keys of nested objects that hold None."""
    if depth > NESTING:
        raise Malformed(TOO_DEEP)
    if drop_empty and depth > 1 and isinstance(value, dict):
        empty_keys = [key for key, item in value.items() if item is None]
        for key in empty_keys:
            del value[key]
    items = value.values() if isinstance(value, dict) else value
    size = 1
    for item in items:
        if isinstance(item, dict | list):
            size += _measure_and_prune(item, depth + 1, drop_empty)
        elif isinstance(item, str | bytes):
            size += len(item) + 1
        else:
            size += 1
    return size
