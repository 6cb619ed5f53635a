"""The parts of a chat that its rendered text lacks."""

import json
from collections.abc import Iterator
from typing import Any

from spmd_rl.data.chat import Chat, thought_and_reply


def left_out(chat: Chat, text: str) -> set[str]:
    """Their kinds, in words."""
    return {kind for kind, part in _parts(chat) if part not in text and not _is_in_other_form(part.strip(), text)}


def _parts(chat: Chat) -> Iterator[tuple[str, str]]:
    for message in chat.messages:
        if (role := message["role"]) != "assistant":
            yield "a tool's result" if role == "tool" else f"a {role} message", message["content"]
            continue
        thought, reply = thought_and_reply(message)
        yield "reasoning", thought
        yield "the assistant's text", reply
        for call in message.get("tool_calls", ()):
            yield from (("a tool call", leaf) for leaf in _texts(call["function"]))
    yield from (("a tool's schema", tool["function"]["name"]) for tool in chat.tools or ())


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _is_in_other_form(part: str, text: str) -> bool:
    forms = part, json.dumps(part, ensure_ascii=False)[1:-1], json.dumps(part)[1:-1], repr(part)[1:-1]
    return any(form in text for form in forms)
