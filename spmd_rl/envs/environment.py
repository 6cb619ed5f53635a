"""What an environment is, and the one that plain functions make."""

import functools
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

import pydantic

from spmd_rl.data.chat import Message, Messages, Tools, as_tools
from spmd_rl.system.user_code import finished

type Step = tuple[Messages, float | None, bool | str]


class Environment:
    """One episode. A class need not derive from this one: only `step` is required. Any method may be async."""

    tools: Sequence[Callable[..., Any] | dict[str, Any]] = ()
    """Shown to the model: functions, or JSON schemas of calls that `step` answers itself."""

    def __init__(self, row: dict[str, Any]) -> None:
        self.row = row

    def start(self) -> Messages | None:
        """The first messages, or None for the row's own prompt."""
        return None

    def step(self, message: Message) -> Step:
        """Answer the model's turn with further messages, a reward, and whether (or why) the episode is over.

        This one runs the calls of the functions in `tools`, until a turn has none.
        """
        calls = [call["function"] for call in message.get("tool_calls", [])]
        return [{"role": "tool", "name": call["name"], "content": self.call(**call)} for call in calls], None, not calls

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        """A tool's result as text. What goes wrong is for the model to read."""
        functions = {_name(tool): tool for tool in self.tools if callable(tool)}
        if name not in functions:
            return unknown_tool(name, list(functions))
        try:
            result = finished(_adapter(functions[name]).validate_python(arguments))
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except pydantic.ValidationError as error:
            return "Error: " + "; ".join(f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in error.errors())
        except (Exception, SystemExit) as error:
            return f"Error: {type(error).__name__}: {error}"

    def close(self, messages: Messages) -> float | None:
        """Called at the end, whatever limit ended it, with all messages after the first. May return a last reward."""
        return None


def unknown_tool(name: str, known: list[str]) -> str:
    return f"Error: there is no tool {name!r}; the tools are: {', '.join(known)}"


def schemas(tools: Sequence[Any]) -> Tools | None:
    """A function's comes from its signature and its docstring."""
    return as_tools([_schema(tool) if callable(tool) else tool for tool in tools])


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = _adapter(function).json_schema()
    parameters.pop("additionalProperties", None)
    for entry in parameters.get("properties", {}).values():
        entry.pop("title", None)  # only the name again
    return {"name": _name(function), "description": inspect.getdoc(function) or "", "parameters": parameters}


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


@functools.cache
def _adapter(function: Any) -> Any:
    """Validating arguments against a function converts them to their annotated types, and then calls it."""
    return pydantic.TypeAdapter(function)
