"""Python objects where an option usually has a name: functions, classes and rows."""

import os
from collections.abc import Mapping, Sized
from typing import Any, Self

import cloudpickle
import yaml

from spmd_rl.errors import UsageError

CODE, SOURCES = ("reward.fn", "env.name", "env.tools", "env.agent"), ("data.train", "data.val")


class Given(str):
    """A name that brings along what it names: rows, or code as a pickle. Only the name is printed and stored."""

    value: Any

    def __new__(cls, name: str, value: Any = None) -> Self:
        (given := super().__new__(cls, name)).value = value
        return given

    def __deepcopy__(self, _: object) -> Self:
        return self


yaml.SafeDumper.add_representer(Given, yaml.SafeDumper.represent_str)


def named(value: Any, key: str) -> Any:
    """With a `Given` for each object, if the option takes any. Rows are one value, though they be a list."""
    if key in SOURCES and isinstance(value, Mapping):
        raise UsageError(f"`{key}` takes rows or sources, and not a mapping; choose one of {list(value)!r:.200}")
    is_rows = key in SOURCES and isinstance(value, list | tuple) and all(isinstance(x, Mapping) for x in value[:1])
    if isinstance(value, list | tuple) and not is_rows:
        return [_named(each, key, at) for at, each in enumerate(value, 1)]
    return _named(value, key, 1)


def _named(value: Any, key: str, position: int) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if key in SOURCES and isinstance(value, Sized) and not isinstance(value, str):
        return Given(f"{type(value).__name__.lower()}{position}", value)
    if key not in CODE or not callable(value):
        return value
    name = getattr(getattr(value, "func", value), "__name__", type(value).__name__).strip("<>")
    try:
        return Given(f"<object {position}>:{name}", cloudpickle.dumps(value))
    except Exception as error:  # each object refuses in its own way
        raise UsageError(f"`{key}`: {name} runs in another process, but cannot be pickled: {error}") from None
