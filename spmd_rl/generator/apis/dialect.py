"""What the server needs of an API."""

import json
from collections.abc import Callable
from typing import Protocol

from spmd_rl.envs.chat_api import ChatCall, Reply
from spmd_rl.envs.drafts import Draft
from spmd_rl.envs.environment import Fields


class Dialect(Protocol):
    """One request in some API's form, and the words for its answer. A stream's methods return server-sent events."""

    call: ChatCall

    def respond(self, replies: list[Reply]) -> Fields:
        """The whole response, to a request that is not streamed."""

    def begin_stream(self, prompt_tokens: int) -> list[str]:
        """The events before any text."""

    def add_text(self, choice: int, news: Draft) -> list[str]:
        """The events for further reasoning and content of a reply. No reasoning follows any content."""

    def end_stream(self, replies: list[Reply]) -> list[str]:
        """The events after all text: the tool calls, why each reply has ended, and the counts of tokens."""


def named_event(data: Fields) -> str:
    """A server-sent event that is named after its `type`."""
    return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"


def as_chat_content(
    content: str | list[Fields], picture_type: str, join_text: Callable[[str | list[Fields]], str]
) -> str | list[Fields]:
    """Join a message's parts into one text. If a picture is among them, they stay apart."""
    if isinstance(content, str) or not any(part.get("type") == picture_type for part in content):
        return join_text(content)
    parts = []
    for part in content:
        if part.get("type") == picture_type:
            parts.append(part)
        else:
            parts.append({"type": "text", "text": join_text([part])})
    return parts
