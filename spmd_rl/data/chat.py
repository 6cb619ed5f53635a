"""Chats in the one form that chat templates take, from the forms in which people store them."""

import json
from dataclasses import dataclass, field
from typing import Any

type Value = Any  # from a user's data, not yet checked: parsed JSON, or what Parquet or Python gave
type Message = dict[str, Value]  # `role` and `content`, and perhaps `tool_calls`, reasoning or a loss mask
type Messages = list[Message]
type ToolCall = dict[str, Value]  # {"type": "function", "function": {"name", "arguments"}}, and perhaps an `id`
type Tools = list[dict[str, Value]]  # each as {"type": "function", "function": SCHEMA}

_ROLES = ("system", "user", "assistant", "tool")
_ROLE_ALIASES = {  # ShareGPT's and the Responses API's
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
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
PARTS = "content_parts"  # a message keeps its content's parts under this key, if any has more than a type and a text
_CASE_INSENSITIVE_KEYS = ("role", "content", "from", "value")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_KEYS = ("image", "images", "image_url", "video", "videos", "video_url", "audio", "audios", "audio_url")
_WHERE_PICTURES_GO = "For a model that sees, a picture is a part of the content, with the type `image`"
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")  # OpenAI's, Llama's, LangChain's and Anthropic's
_CALL_KEYS = ("function", "name", "type", "id", "call_id", "tool_call_id", "index", "status")
_EMPTY_CELLS = ("", "[]", "{}", "none", "null", "nan", "n/a")  # how a table says that a value is missing


class Malformed(ValueError):
    """A value is not what its field should hold. Whoever catches this adds where it came from."""


class Unusable(Malformed):
    """A row that is dropped and counted. `reason` completes "dropped 3 ..."."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        """Word it for an episode, which has no row to drop."""
        return f"this is a chat {self.reason}"


@dataclass(slots=True)
class Chat:
    messages: Messages
    tools: Tools | None = None
    switches: dict[str, Value] = field(default_factory=dict)  # for the template, such as `enable_thinking`
    keeps_empty_thought: bool = False  # the last reply follows the empty thought, if any, that ends its prompt


def as_messages(value: Value, name: str) -> Messages:
    """Read the field `name`: one or a list of {role, content}, of ShareGPT's {from, value}, or of Responses items."""
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list) or not items:
        raise Malformed(f"`{name}` must be text or a list of {{role, content}}, not {value!r:.80}")
    messages: Messages = []
    for number, item in enumerate(items, 1):
        try:
            message = _read_message(item)
        except Malformed as error:
            raise Malformed(f"message {number} of `{name}` {error}") from None
        if item.get("type") == "function_call" and messages and messages[-1]["role"] == "assistant":
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def as_tools(value: Value) -> Tools | None:
    """Read a list of schemas, each flat or wrapped in {function}. The list may be JSON text."""
    if isinstance(value, str):
        if not value.strip():
            return None
        value = _parse_json(value, "`tools`")
    if not value:
        return None
    tools = []
    for tool in as_list(value):
        schema = _unwrap_function(tool)
        if schema is None or not isinstance(schema.get("name"), str):
            raise Malformed(f"each of `tools` must be an object with a name, not {tool!r:.80}")
        function = {key: item for key, item in schema.items() if key != "type"}
        tools.append({"type": "function", "function": function})
    return tools


def as_list(value: Value) -> list[Value]:
    """Let a single value stand for a list of one."""
    return value if isinstance(value, list) else [value]


def tool_call(name: str, arguments: dict[str, Value]) -> ToolCall:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def holds_something(value: object) -> bool:
    """Tell whether it is more than a missing value, or a list or an object of missing values."""
    if isinstance(value, str):
        return value.strip().lower() not in _EMPTY_CELLS
    if isinstance(value, dict):
        return any(holds_something(item) for item in value.values())
    if isinstance(value, list | tuple):
        return any(holds_something(item) for item in value)
    return value is not None and value != b""


def thought_and_reply(message: Message) -> tuple[str, str]:
    """Return an assistant's reasoning, from its content or from a key of its own, and the rest of its content."""
    thought, _, reply = message["content"].rpartition("</think>")
    thought = thought.split("<think>", 1)[-1]
    if thought:
        return thought, reply
    for key in REASONING_KEYS:
        if isinstance(message.get(key), str):
            return message[key], reply
    return "", reply


def without_keys(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _read_message(item: Value) -> Message:
    if type(item) is dict and len(item) == 2 and item.get("role") in _ROLES and type(item.get("content")) is str:
        return {"role": item["role"], "content": item["content"]}  # nearly all messages take this shortcut
    if not isinstance(item, dict):
        raise Malformed(f"must be an object with a role and content, not {item!r:.60}")
    message = _normalize_keys(item)

    item_type = message.pop("type", None)  # of the Responses API
    if item_type == "function_call":
        return {"role": "assistant", "content": "", "tool_calls": _read_calls(message)}
    if item_type == "function_call_output":
        result = {"role": "tool", "content": _read_text(message.get("output"))}
        if "call_id" in message:
            result["tool_call_id"] = message["call_id"]
        return result
    return _read_turn(message)


def _normalize_keys(item: Message) -> Message:
    """Fold the case of the main keys, and drop those whose value is None: templates ask whether a key is there."""
    message = {}
    for key, value in item.items():
        folded = str(key).strip().lower()
        if folded in _CASE_INSENSITIVE_KEYS:
            message[folded] = value
        else:
            message[key] = value
    return {key: value for key, value in message.items() if value is not None}


def _read_turn(message: Message) -> Message:
    """Read a message that has a role. Keys that mean nothing here stay, since the template may read them."""
    for key in _MEDIA_KEYS:
        if holds_something(message.get(key)):
            raise Malformed(f"has `{key}`, but only text is supported there. {_WHERE_PICTURES_GO}")
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if isinstance(role, str):
        role = role.strip().lower()
        role = _ROLE_ALIASES.get(role, role)
    if role == "function_call":  # ShareGPT's
        return {"role": "assistant", "content": "", "tool_calls": _read_calls(content)}
    if not isinstance(role, str) or role not in _ROLES:
        raise Malformed(f"has the role {role!r}, which is none of system, user, assistant and tool")

    if role == "assistant" and isinstance(message.get("refusal"), str):  # OpenAI keeps it apart from the content
        content = _add_refusal(content, message.pop("refusal"))
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if calls:
        message["tool_calls"] = _read_calls(calls)
        content = content or ""
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        content = [_refusal_as_text(part) for part in content]
    text = _read_text(content)
    if isinstance(content, list) and any(part.keys() - {"type", "text", "annotations"} for part in content):
        for key in _MEDIA_KEYS:
            if any(holds_something(part.get(key)) for part in content):
                raise Malformed(f"has `{key}` in a part of text. {_WHERE_PICTURES_GO}")
        message[PARTS] = [part | {"text": _read_text(part["text"])} for part in content]
    return {"role": role, "content": text, **message}


def _add_refusal(content: Value, refusal: str) -> Value:
    if not refusal:
        return content
    if not content:
        return refusal
    if isinstance(content, list):
        return [*content, {"type": "text", "text": f"\n\n{refusal}"}]
    text = _read_text(content)
    return text if refusal in text else f"{text}\n\n{refusal}"


def _refusal_as_text(part: Value) -> Value:
    if isinstance(part, dict) and part.get("type") == "refusal":
        return without_keys(part, "refusal") | {"type": "text", "text": part.get("refusal")}
    return part


def _read_text(content: Value) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, int | float) and not isinstance(content, bool):
        return str(content)
    if isinstance(content, list):
        if all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in content):
            return "".join(_read_text(part.get("text")) for part in content)
        for part in content:
            if isinstance(part, dict) and part.get("type") not in (None, *_TEXT_PARTS):
                raise Malformed(f"must have text as its content, not a part of the type `{part['type']!s:.60}`")
    raise Malformed(f"must have text as its content, not {content!r:.60}")


def _read_calls(value: Value) -> list[ToolCall]:
    if isinstance(value, str):
        value = _parse_json(value, "has a tool call that")
    return [_read_call(entry) for entry in as_list(value)]


def _read_call(entry: Value) -> ToolCall:
    function = _unwrap_function(entry) or {}
    arguments = _find_arguments(entry | function) if function else {}
    if isinstance(arguments, str):  # as OpenAI stores them; a template would quote them a second time
        arguments = _parse_json(arguments, "has an argument list that")
    if not (isinstance(arguments, dict) and isinstance(function.get("name"), str)):
        raise Malformed(f"has a tool call without a name and an object of arguments: {entry!r:.80}")
    call = tool_call(function["name"], arguments)
    call_id = entry.get("call_id") or entry.get("id")  # a result of the Responses API refers to `call_id`
    if call_id:
        call["id"] = call_id
    return call


def _find_arguments(call: dict[str, Value]) -> Value:
    """A call may have no arguments. But then it must have nothing else that could be meant as them."""
    for key in _ARGUMENT_KEYS:
        if call.get(key):
            return call[key]
    if any(call.get(key) is not None for key in _ARGUMENT_KEYS):
        return {}
    for key, value in call.items():
        if key not in _CALL_KEYS and holds_something(value):
            raise Malformed(f"has a tool call with `{key!s:.60}` and no `arguments`; put its arguments under that key")
    return {}


def _unwrap_function(entry: Value) -> dict[str, Value] | None:
    """Return the object under `function`, or the entry itself if it is flat. None if that is no object."""
    if not isinstance(entry, dict):
        return None
    function = entry.get("function", entry)
    return function if isinstance(function, dict) else None


def _parse_json(text: str, subject: str) -> Value:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"{subject} is not valid JSON: {error}") from None
