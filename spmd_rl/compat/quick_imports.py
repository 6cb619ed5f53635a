"""While they are imported, the libraries spend seconds on what a run rarely needs.

- Functions under `torch.compile` import all of Inductor as they are defined, and not as they are first called.
- transformers imports `scipy.optimize` for the losses of object detection.
- For each operator, torch finds the line that registers it with `inspect`, which resolves the path of every module.
"""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from unittest import mock

import torch

from spmd_rl.compat.unused_imports import without_optional_libraries

type Function = Callable[..., object]

_compile: Callable[..., Function] = torch.compile
_OPTIMIZE = "scipy.optimize"


@contextlib.contextmanager
def importing_quickly() -> Iterator[None]:
    """Wrap the import of vLLM or Megatron."""
    with (
        without_optional_libraries(),
        mock.patch.object(torch, "compile", compile_at_first_call),
        mock.patch.object(torch._library.utils, "get_source", name_caller),
    ):
        _import_losses_without_scipy()
        yield


def compile_at_first_call(model: Function | None = None, **options: object) -> Function:
    """Stand in for `torch.compile`."""
    if model is None:
        return lambda function: compile_at_first_call(function, **options)
    if not inspect.isfunction(model):
        return _compile(model, **options)
    function = model
    compiled = functools.cache(lambda: _compile(function, **options))

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():  # within another such function
            return function(*args, **kwargs)
        return compiled()(*args, **kwargs)

    return call


def name_caller(stacklevel: int) -> str:
    frame = sys._getframe(stacklevel)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _import_losses_without_scipy() -> None:
    """transformers gets a function that imports the real one when it is called."""
    if _OPTIMIZE not in sys.modules:
        stand_in = ModuleType(_OPTIMIZE)
        vars(stand_in)["linear_sum_assignment"] = _linear_sum_assignment
        sys.modules[_OPTIMIZE] = stand_in
        try:
            importlib.import_module("transformers.loss.loss_utils")
        finally:
            del sys.modules[_OPTIMIZE]


def _linear_sum_assignment(*args: object, **kwargs: object) -> object:
    return importlib.import_module(_OPTIMIZE).linear_sum_assignment(*args, **kwargs)
