"""Users' own code, named by path."""

import asyncio
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from spmd_rl.errors import UsageError

_event_loop = functools.cache(asyncio.new_event_loop)  # one for all calls, since async clients bind to theirs


def finished(result: Any) -> Any:
    """What a function returned, or if it is async, what it comes to."""
    return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


def called_with(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    """With those of the keywords that it takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(**{name: value for name, value in keywords.items() if takes_all or name in parameters})


@functools.cache
def load(spec: str, kind: str = "function") -> Callable[..., Any]:
    """What FILE.py:NAME or MODULE:NAME names."""
    location, _, name = spec.rpartition(":")
    if not location or not name:
        raise UsageError(f"it is not FILE.py:{kind.upper()} or MODULE:{kind.upper()}")
    module = _file(Path(location).expanduser().resolve()) if location.endswith(".py") else _module(location)
    found = getattr(module, name, None)
    if not callable(found):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UsageError(f"{location} has no {kind} `{name}`; it has: {', '.join(own) or 'none'}")
    return found


def _module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports is not
        raise UsageError(f"there is no module {name}") from None


@functools.cache
def _file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"users_file_{len(sys.modules)}_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"there is no file {path}")
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
