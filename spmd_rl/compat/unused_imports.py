"""Importing any part of Megatron-Bridge imports all of it: every model family, ModelOpt, PEFT and `datasets`.
Megatron itself imports FlashInfer, ModelOpt, fla and wandb if it finds them, and vLLM imports `scipy.signal`, the
kernels of b12x and `ml_dtypes`. A plain run needs none of these, and they would take half of its time for imports.
"""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from types import ModuleType

_PACKAGES = ("megatron.bridge", "megatron.bridge.models", "megatron.bridge.models.conversion")  # each imports much
_OPTIONAL = ("flashinfer", "modelopt", "fla", "wandb", "scipy.signal", "b12x", "ml_dtypes")
_deferred: list[ModuleType] = []  # the packages whose `__init__` has not run


def defer_bridge_packages() -> None:
    """Let the modules of these packages be imported by themselves."""
    for name in _PACKAGES:
        if name not in sys.modules:
            _defer(name)


def _defer(name: str) -> None:
    """The package's `__init__` runs only once somebody asks for one of its names, as a user's program may."""
    spec = importlib.util.find_spec(name)
    assert spec is not None
    package = importlib.util.module_from_spec(spec)

    def initialize_for(attribute: str) -> object:
        is_private = attribute.startswith("_") and attribute not in ("__all__", "__version__")
        if is_private or PathFinder.find_spec(attribute, package.__path__):  # a module of the package
            raise AttributeError(attribute)
        _initialize_deferred()
        return getattr(package, attribute)

    vars(package)["__getattr__"] = initialize_for
    _deferred.append(package)
    sys.modules[name] = package
    parent, _, child = name.rpartition(".")
    setattr(sys.modules[parent], child, package)


def _initialize_deferred() -> None:
    """Run every `__init__`, the innermost first. Without that of `models`, AutoBridge would know no family."""
    while _deferred:
        package = _deferred.pop()
        del vars(package)["__getattr__"]
        spec = package.__spec__
        assert spec is not None and spec.loader is not None
        spec.loader.exec_module(package)


@contextlib.contextmanager
def without_optional_libraries() -> Iterator[None]:
    """Inside this block they seem to be absent, unless they have been imported already."""
    hidden = [name for name in _OPTIONAL if name not in sys.modules]
    for name in hidden:
        sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
