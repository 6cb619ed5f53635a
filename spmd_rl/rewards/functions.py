"""Loads a reward function from its name and calls it. This is the code that runs inside a worker process."""

import asyncio
import functools
import importlib
import importlib.util
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from spmd_rl.errors import UsageError
from spmd_rl.rewards import graders

SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class Call:
    """Completions of one prompt, to be scored together."""

    prompt: Any  # text, or a list of messages
    columns: dict[str, Any]
    texts: list[str]
    ids: list[list[int]]
    step: int = 0
    steps: int = 0


@dataclass(frozen=True)
class Result:
    rewards: list[float]  # NaN where the function does not apply
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)  # one value for each completion


def required_columns(spec: str) -> list[str]:
    """Load the function, and name the columns without which it cannot be called."""
    if spec in graders.BUILT_IN:
        graders.BUILT_IN[spec]("1", "1")  # imports what it needs
        return []
    return [
        name
        for name, parameter in inspect.signature(_function(spec)).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        and name not in SUPPLIED
    ]


def score(spec: str, call: Call) -> Result:
    if spec in graders.BUILT_IN:
        gold = graders.gold_answer(call.columns) or ""
        return Result(_numbers([graders.BUILT_IN[spec](text, gold) for text in call.texts], len(call.texts)))

    count, is_chat, logged = len(call.texts), isinstance(call.prompt, list), Result([])

    def log_extra(column: str, values: Any) -> None:
        if len(values) != count:
            raise ValueError(f"log_extra({column!r}) was given {len(values)} values for {count} completions")
        plain = (value.tolist() if hasattr(value, "tolist") else value for value in values)
        logged.extras[str(column)] = [x if isinstance(x, str | int | float | None) else str(x) for x in plain]

    arguments = {name: [value] * count for name, value in call.columns.items()} | {
        "prompts": [call.prompt] * count,
        "completions": [[{"role": "assistant", "content": text}] if is_chat else text for text in call.texts],
        "completion_ids": call.ids,
        "trainer_state": SimpleNamespace(global_step=call.step, max_steps=call.steps),
        "log_metric": lambda name, value: logged.metrics.append((str(name), float(value))),
        "log_extra": log_extra,
    }
    function = _function(spec)
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    rewards = function(**arguments)
    if inspect.isawaitable(rewards):
        rewards = _event_loop().run_until_complete(rewards)
    return Result(_numbers(rewards, count), logged.metrics, logged.extras)


def _numbers(rewards: Any, count: int) -> list[float]:
    if isinstance(rewards, str | dict) or not hasattr(rewards, "__len__") or len(rewards) != count:
        raise ValueError(f"it must return a list of {count} rewards, one for each completion, not {rewards!r:.200}")
    numbers = [math.nan if reward is None else float(reward) for reward in rewards]
    if any(map(math.isinf, numbers)):
        raise ValueError(f"it returned an infinite reward: {numbers}")
    return numbers


_event_loop = functools.cache(asyncio.new_event_loop)  # one for all calls, since async clients bind to theirs


@functools.cache
def _function(spec: str) -> Callable[..., Any]:
    location, _, name = spec.rpartition(":")
    if not location or not name:
        raise UsageError(f"it is not a built-in ({', '.join(graders.BUILT_IN)}), FILE.py:FUNCTION or MODULE:FUNCTION")
    module = _file(Path(location).expanduser().resolve()) if location.endswith(".py") else _module(location)
    function = getattr(module, name, None)
    if not callable(function):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UsageError(f"{location} has no function `{name}`; it has: {', '.join(own) or 'none'}")
    return function


def _module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports is not
        raise UsageError(f"there is no module {name}") from None


@functools.cache
def _file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"reward_file_{len(sys.modules)}_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"there is no file {path}")
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
