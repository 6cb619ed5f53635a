"""Loads a reward function from its name and calls it. This is the code that runs inside a worker process."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from spmd_rl.chat import Messages
from spmd_rl.errors import UsageError
from spmd_rl.loading import finished, load
from spmd_rl.rewards import graders

SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class Call:
    """Completions of one row, to be scored together."""

    prompt: Any  # text, or a list of messages
    columns: dict[str, Any]
    texts: list[str]
    ids: list[list[int]]
    step: int = 0
    steps: int = 0
    episodes: list[tuple[Messages, Messages]] | None = None  # of several turns: each one's first messages, and the rest

    def part(self, samples: range) -> "Call":
        at = slice(samples.start, samples.stop)
        return replace(self, texts=self.texts[at], ids=self.ids[at], episodes=self.episodes and self.episodes[at])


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
    if call.episodes is not None:
        arguments["prompts"], arguments["completions"] = map(list, zip(*call.episodes, strict=True))
    function = _function(spec)
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    return Result(_numbers(finished(function(**arguments)), count), logged.metrics, logged.extras)


def _numbers(rewards: Any, count: int) -> list[float]:
    if isinstance(rewards, str | dict) or not hasattr(rewards, "__len__") or len(rewards) != count:
        raise ValueError(f"it must return a list of {count} rewards, one for each completion, not {rewards!r:.200}")
    numbers = [math.nan if reward is None else float(reward) for reward in rewards]
    if any(map(math.isinf, numbers)):
        raise ValueError(f"it returned an infinite reward: {numbers}")
    return numbers


def _function(spec: str) -> Callable[..., Any]:
    if ":" not in spec[1:]:
        raise UsageError(f"it is not a built-in ({', '.join(graders.BUILT_IN)}), FILE.py:FUNCTION or MODULE:FUNCTION")
    return load(spec)
