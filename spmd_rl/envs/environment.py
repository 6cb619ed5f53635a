"""What an environment is, and the one that plain functions make."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable
from typing import Any

import pydantic

from spmd_rl.data.chat import Malformed, Message, Messages, Tools, as_list, as_tools
from spmd_rl.data.picture_files import check_size, is_decoded, unwrap
from spmd_rl.data.picture_marks import is_picture_part
from spmd_rl.system.user_code import await_if_async

type Fields = dict[str, Any]  # a JSON object: a row, a tool's schema, or a call's arguments
type ToolFunction = Callable[..., object]
type GivenReward = float | dict[str, float] | None  # a number, or named parts that add up to it
type Step = tuple[Messages, GivenReward, bool | str]  # further messages, a reward, and whether (or why) it is over


class Environment:
    """One episode. A class need not derive from this one: only `step` is required. Any method may be async."""

    tools: Iterable[ToolFunction | Fields] = ()
    """Shown to the model: functions, or JSON schemas of calls that `step` answers itself."""

    def __init__(self, row: Fields) -> None:
        self.row = row

    def start(self) -> Messages | None:
        """The first messages, or None for the row's own prompt."""
        return None

    def step(self, message: Message) -> Step:
        """Answer the model's turn with further messages, a reward, and whether (or why) the episode is over.

        This one runs the calls of the functions in `tools`, until a turn has none.
        """
        calls = [call["function"] for call in message.get("tool_calls", [])]
        results = [{"role": "tool", "name": call["name"], "content": self.call(**call)} for call in calls]
        return results, None, not calls

    def call(self, name: str, arguments: Fields) -> str | list[object]:
        """Run a tool, and return its result as text, or as content parts if it has pictures.

        An error is returned as text too, for the model to read.
        """
        functions = {_name(tool): tool for tool in self.tools if callable(tool)}
        if name not in functions:
            return unknown_tool(name, list(functions))
        try:
            result = await_if_async(_adapter(functions[name]).validate_python(arguments))
            if isinstance(result, str):
                return result
            parts = list(result) if isinstance(result, tuple) else as_list(result)
            if any(_holds_picture(part) for part in parts):
                return _with_checked_sizes([piece for part in parts for piece in _as_parts(part)])
            return _with_checked_sizes(_as_json_with_pictures(result))
        except pydantic.ValidationError as error:
            return f"Error: {_describe_arguments(error)}"
        except (Exception, SystemExit) as error:
            return f"Error: {type(error).__name__}: {error}"

    def close(self, messages: Messages) -> GivenReward:
        """Called at the end, whatever limit ended it, with all messages after the first. May return a last reward."""
        return None


def _holds_picture(part: object) -> bool:
    """Whether a part of a tool's result is a picture itself. One that only names a picture is data like any other."""
    if not is_picture_part(part):
        return False
    source = unwrap(part)
    return is_decoded(source) or isinstance(source, bytes) or str(source).startswith("data:image/")


def _with_checked_sizes(content: str | list[object]) -> str | list[object]:
    """The model often chooses a picture's size, as of a crop. So a bad one is an error for it, and not for the run."""
    if isinstance(content, str):
        return content
    try:
        for source in map(unwrap, content):
            if is_decoded(source):
                check_size(source.size)
    except Malformed as error:
        return f"Error: {error}"
    return content


def _as_json_with_pictures(result: object) -> str | list[object]:
    """Write a result as JSON. Any pictures within it follow the text, in which they are numbered."""
    pictures = []

    def spell(value: object) -> str:
        if not is_decoded(value):
            return str(value)
        pictures.append(value)
        return f"picture {len(pictures)}"

    text = json.dumps(result, ensure_ascii=False, default=spell)
    if not pictures:
        return text
    return [{"type": "text", "text": text}, *pictures]


def _as_parts(part: object) -> list[object]:
    if _holds_picture(part) or (isinstance(part, dict) and part.get("type") == "text"):
        return [part]
    content = part if isinstance(part, str) else _as_json_with_pictures(part)
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content


def unknown_tool(name: str, known: list[str]) -> str:
    return f"Error: there is no tool {name!r}; the tools are: {', '.join(known)}"


def schemas(tools: Iterable[ToolFunction | Fields]) -> Tools | None:
    """The tools as a chat template takes them. A function's schema comes from its signature and its docstring."""
    return as_tools([_schema(tool) if callable(tool) else tool for tool in tools])


def _schema(function: ToolFunction) -> Fields:
    parameters = _adapter(function).json_schema()
    parameters.pop("additionalProperties", None)
    for entry in parameters.get("properties", {}).values():
        entry.pop("title", None)  # only the name again
    return {"name": _name(function), "description": inspect.getdoc(function) or "", "parameters": parameters}


def _name(function: ToolFunction) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _describe_arguments(error: pydantic.ValidationError) -> str:
    """Say which of a call's arguments are wrong, and how."""
    problems = []
    for problem in error.errors():
        argument = ".".join(str(part) for part in problem["loc"])
        problems.append(f"{argument}: {problem['msg']}")
    return "; ".join(problems)


@functools.cache
def _adapter(function: ToolFunction) -> pydantic.TypeAdapter[object]:
    """Validating arguments against a function converts them to their annotated types, and then calls it."""
    return pydantic.TypeAdapter(function)  # type: ignore[arg-type]
