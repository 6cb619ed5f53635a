"""The text of a reply that is still being sampled. A stream cannot take any back, so what is in doubt has to wait."""

import re
from dataclasses import dataclass

from spmd_rl.data.channel_format import CALL_OPENER
from spmd_rl.data.chat import Message
from spmd_rl.data.toolcalls import parse_reply
from spmd_rl.envs.thoughts import find_stop, with_reasoning_apart

_THOUGHT_TAGS = ("<think>", "</think>")
_CALL_MARKERS = ("<tool_call>", "<TOOLCALL>", "<|python_tag|>", "[TOOL_CALLS]", CALL_OPENER)
_HARMONY_RECIPIENT = re.compile(r"\s*(to?|to=\S*)\s*")  # may come before the first mark of that format
_PART_OF_A_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class Draft:
    """Some of a reply's text."""

    reasoning: str = ""
    content: str = ""

    @classmethod
    def of(cls, message: Message) -> "Draft":
        return cls(message.get("reasoning_content", ""), message["content"])

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.content)


def read_draft(text: str, stops: tuple[str, ...], starts_in_thought: bool, may_call: bool) -> Draft:
    """What a turn's text so far settles of its reply: nothing that may be part of a stop text, a tag or a call."""
    text = text.rstrip(_PART_OF_A_CHARACTER)
    text = text[: find_stop(text, stops, starts_in_thought)]
    text = _without_begun_marker(text, (*stops, *_THOUGHT_TAGS, *_CALL_MARKERS, "<|channel|>"))
    if _HARMONY_RECIPIENT.fullmatch(text):
        return Draft()
    draft = Draft.of(with_reasoning_apart(parse_reply(text, None), starts_in_thought))
    content = draft.content
    if may_call:
        for marker in _CALL_MARKERS:
            content = content.partition(marker)[0]
        if content.lstrip().startswith("{"):
            content = ""
    return Draft(draft.reasoning, content.rstrip())


def _without_begun_marker(text: str, markers: tuple[str, ...]) -> str:
    """Cut off any ending with which one of the markers begins, until there is none."""
    while True:
        longest = max(_count_begun(text, marker) for marker in markers)
        if not longest:
            return text
        text = text[:-longest]


def _count_begun(text: str, marker: str) -> int:
    """The most characters of the marker, short of all, with which the text ends."""
    return next((count for count in range(len(marker) - 1, 0, -1) if text.endswith(marker[:count])), 0)


class SentText:
    """What one client has been sent of one reply."""

    def __init__(self) -> None:
        self._sent = Draft()

    def advance(self, draft: Draft) -> Draft:
        """Return what is new in a later draft, and note it as sent."""
        sent = self._sent
        reasoning = ""
        content = ""
        if draft.reasoning.startswith(sent.reasoning) and not sent.content:
            reasoning = draft.reasoning.removeprefix(sent.reasoning)
        if draft.content.startswith(sent.content):
            content = draft.content.removeprefix(sent.content)
        self._sent = Draft(sent.reasoning + reasoning, sent.content + content)
        return Draft(reasoning, content)

    def complete(self, message: Message) -> Draft:
        """Return the rest of the finished reply.

        A later tag may have shown that what was sent as content was reasoning. Then the content gets a `</think>` after
        that, and so is still known as this reply when the client sends it back.
        """
        final = Draft.of(message)
        if final.content.startswith(self._sent.content):
            return self.advance(final)
        return Draft(content="</think>" + final.content)
