"""Harmony, gpt-oss's format: a turn is several messages, each on a channel and perhaps to a tool."""

import re
from typing import NamedTuple

_OPENING = re.compile(r"\s*(to=\S+\s*)?<\|channel\|>")
_MESSAGE = re.compile(r"(.*?)<\|message\|>(.*?)(?:<\|(?:end|call|return)\|>|\Z)", re.DOTALL)
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([\w.-]+)")


class Turn(NamedTuple):
    content: str  # as other families write it: any reasoning within <think>, which stays open if nothing follows
    calls: list[tuple[str, str]]  # each one's tool, and the text of its arguments


def read_turn(text: str) -> Turn | None:
    """`text` follows the generation prompt, and has its special tokens. None if it is in another format."""
    if not _OPENING.match(text):
        return None
    thoughts, replies, calls = list[str](), list[str](), []
    for header, body in _MESSAGE.findall(text):
        if recipient := _RECIPIENT.search(header):
            calls.append((recipient[1], body))
        else:
            (thoughts if "<|channel|>analysis" in header else replies).append(body)
    thought = "<think>" + "\n".join(thoughts) + "</think>" * bool(replies or calls) if thoughts else ""
    return Turn(thought + "\n".join(replies), calls)
