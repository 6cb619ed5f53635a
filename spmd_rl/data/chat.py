"""Chats in the one form that chat templates take, from the forms in which people store them."""

import json
from dataclasses import dataclass
from typing import Any

type Message = dict[str, Any]
type Messages = list[Message]
type Tools = list[dict[str, Any]]

_ROLES = {  # ShareGPT's and the Responses API's
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "model": "assistant",
    "developer": "system",
    "observation": "tool",
    "function": "tool",
    "ipython": "tool",
}
_KEYS = ("role", "content", "from", "value")
_TEXT_PARTS = ("text", "input_text", "output_text")


class Malformed(ValueError):
    """A value is not what its field should hold. Whoever catches this adds where it came from."""


@dataclass(frozen=True)
class Chat:
    messages: Messages
    tools: Tools | None = None
    thinking: bool | None = None


def as_messages(value: Any, name: str) -> Messages:
    """From a list of {role, content}, of ShareGPT's {from, value} or of Responses API items, or from one of those."""
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list) or not items:
        raise Malformed(f"`{name}` must be text or a list of {{role, content}}, not {value!r:.80}")
    messages: Messages = []
    for number, item in enumerate(items, 1):
        try:
            message = _message(item)
        except Malformed as error:
            raise Malformed(f"message {number} of `{name}` {error}") from None
        if item.get("type") == "function_call" and messages and messages[-1]["role"] == "assistant":
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def as_tools(value: Any) -> Tools | None:
    """From a list of schemas, flat or wrapped in {function}, or from that as JSON text."""
    if isinstance(value, str):
        value = _decoded(value, "`tools`") if value.strip() else None
    if not value:
        return None
    tools = []
    for tool in value if isinstance(value, list) else [value]:
        schema = tool.get("function", tool) if isinstance(tool, dict) else None
        if not (isinstance(schema, dict) and isinstance(schema.get("name"), str)):
            raise Malformed(f"each of `tools` must be an object with a name, not {tool!r:.80}")
        tools.append({"type": "function", "function": {key: item for key, item in schema.items() if key != "type"}})
    return tools


def tool_call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _message(item: Any) -> Message:
    if not isinstance(item, dict):
        raise Malformed(f"must be an object with a role and content, not {item!r:.60}")
    named = {ours if (ours := str(key).strip().lower()) in _KEYS else key: value for key, value in item.items()}
    message = {key: value for key, value in named.items() if value is not None}  # templates ask whether a key is there
    kind = message.pop("type", None)
    if kind == "function_call":
        return {"role": "assistant", "content": "", "tool_calls": _calls(message)}
    if kind == "function_call_output":
        return {"role": "tool", "content": _text(message.get("output"))}
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content", None) if "content" in message else message.pop("value", None)
    role = role.strip().lower() if isinstance(role, str) else role
    if role == "function_call":
        return {"role": "assistant", "content": "", "tool_calls": _calls(content)}
    if not isinstance(role, str) or (role := _ROLES.get(role, role)) not in ("system", "user", "assistant", "tool"):
        raise Malformed(f"has the role {role!r}, which is none of system, user, assistant and tool")
    if calls := message.pop("tool_calls", None):
        message["tool_calls"], content = _calls(calls), content or ""
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    return {"role": role, "content": _text(content), **message}


def _text(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(x, dict) and x.get("type") in _TEXT_PARTS for x in content):
        return "".join(_text(part.get("text")) for part in content)
    if isinstance(content, int | float) and not isinstance(content, bool):
        return str(content).removesuffix(".0")
    if not isinstance(content, str):
        raise Malformed(f"must have text as its content, not {content!r:.60}")
    return content


def _calls(value: Any) -> list[dict[str, Any]]:
    value, calls = _decoded(value, "has a tool call that") if isinstance(value, str) else value, []
    for entry in value if isinstance(value, list) else [value]:
        call = entry.get("function", entry) if isinstance(entry, dict) else None
        arguments = (call.get("arguments") or {}) if isinstance(call, dict) else None
        if isinstance(arguments, str):  # as OpenAI stores them; a template would quote them a second time
            arguments = _decoded(arguments, "has an argument list that")
        if not (isinstance(arguments, dict) and call is not None and isinstance(call.get("name"), str)):
            raise Malformed(f"has a tool call without a name and an object of arguments: {entry!r:.80}")
        calls.append(tool_call(call["name"], arguments) | ({"id": entry["id"]} if entry.get("id") else {}))
    return calls


def _decoded(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"{what} is not valid JSON: {error}") from None
