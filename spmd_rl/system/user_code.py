"""Users' own code, named by path."""

import ast
import asyncio
import contextlib
import functools
import importlib
import importlib.util
import inspect
import json
import pickle
import re
import sys
from collections.abc import Callable
from enum import Enum
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, ClassVar

from spmd_rl.config.objects import Given
from spmd_rl.errors import UsageError

type Sources = dict[str, bytes]  # by path

_OURS = re.escape(str(Path(__file__).parents[1]))
_LIBRARY = re.compile(rf"/(site-packages|dist-packages|lib(64)?/python3\.\d+)/|^{_OURS}/")
event_loop = functools.cache(asyncio.new_event_loop)  # one for all calls, since async clients bind to theirs


def finished(result: Any) -> Any:
    """What a function returned, or if it is async, what it comes to."""
    return event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


def plain(value: Any) -> Any:
    """As JSON's types, which the rank can unpickle and a tokenizer can read."""

    def simplified(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else other.value if isinstance(other, Enum) else str(other)

    return json.loads(json.dumps(value, ensure_ascii=False, default=simplified).encode(errors="replace"))


def called_with(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    """With those of the keywords that it takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(**{name: value for name, value in keywords.items() if takes_all or name in parameters})


@functools.cache
def load(spec: str, kind: str = "function") -> Callable[..., Any]:
    """What FILE.py:NAME or MODULE:NAME names."""
    if isinstance(spec, Given):
        return pickle.loads(spec.value)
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
    """Under its real name, within its package if it has one. It gets another only if that name is taken."""
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    root = _root_of(path)
    sys.path += [str(folder) for folder in dict.fromkeys((root, path.parent))]  # the latter for its neighbours
    top, *rest = parts = path.relative_to(root).with_suffix("").parts
    name = None
    with contextlib.suppress(ImportError, ValueError):  # a name with a dot, or that of a module with no file
        found = importlib.util.find_spec(top)
        places = [found.origin, *(found.submodule_search_locations or ())] if found else []
        is_ours = str(root / top if rest else path) in places
        name = ".".join(parts).removesuffix(".__init__") if is_ours else None
    if name is not None:
        return importlib.import_module(name)
    loader = _FirstVersion(f"users_file_{len(sys.modules)}_{path.stem}", str(path))
    spec: Any = importlib.util.spec_from_loader(loader.name, loader)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _root_of(path: Path) -> Path:
    """The folder from which Python would import it: above its packages, and all that its relative imports reach."""
    statements = ast.walk(ast.parse(_FirstVersion.sources.get(str(path)) or path.read_bytes(), path))
    reach = max((each.level for each in statements if isinstance(each, ast.ImportFrom)), default=0)
    return next((x for x in path.parents[reach:] if not (x / "__init__.py").is_file()), path.parents[-1])


def hold_versions(sources: Sources) -> Sources:
    """From now on, a user's module is run from these `sources`, whatever becomes of its file. Others are added."""
    _FirstVersion.sources = sources
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _FirstVersion)
    return sources


class _FirstVersion(SourceFileLoader):
    sources: ClassVar[Sources] = {}

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader and not _LIBRARY.search(spec.origin):
            spec.loader = cls(name, spec.origin)
        return spec

    def get_code(self, name: str) -> CodeType:
        if self.path not in self.sources:
            self.sources[self.path] = self.get_data(self.path)
        return self.source_to_code(self.sources[self.path], self.path)
