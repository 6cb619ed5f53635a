"""Tells a model's reasoning from its reply, in the text of a turn with its special tokens."""

import re
from collections.abc import Iterable

from spmd_rl.batch import Ints
from spmd_rl.data.channel_format import THOUGHT_CLOSER
from spmd_rl.data.chat import Message, thought_and_reply
from spmd_rl.data.tokenizer import Tokenizer

THOUGHT_ENDS = ("</think>", "<|end|>", THOUGHT_CLOSER)

_THOUGHT = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL)
# In Harmony, all of a turn is reasoning or a header, up to the text of its first message on another channel.
_HARMONY_START = re.compile(r"\s*(to=\S+\s*)?<\|channel\|>")
_HARMONY_REPLY = re.compile(r"<\|channel\|>(?!analysis).*?<\|message\|>", re.DOTALL)
_TOKENS_FOR_AN_OPENER = 16


def opens_thought(prompt: list[int] | Ints, tokenizer: Tokenizer) -> bool:
    """Whether the prompt ends with a `<think>`, so that the model begins within a thought."""
    ending = tokenizer.decode_with_tags([int(token) for token in prompt[-_TOKENS_FOR_AN_OPENER:]])
    return ending.rstrip().endswith("<think>")


def ends_in_thought(text: str, starts_in_thought: bool) -> bool:
    """Whether the model is still reasoning at the end of this text."""
    if _HARMONY_START.match(text):
        return "<|channel|>analysis" in text and "<|end|>" not in text
    if starts_in_thought:
        text = "<think>" + text
    return text.rfind("<think>") > text.rfind("</think>")


def with_reasoning_apart(message: Message, starts_in_thought: bool) -> Message:
    """Move a thought from `content` to `reasoning_content`, also one that is not closed."""
    content = message["content"]
    closed = content
    if "</think>" not in content and (starts_in_thought or "<think>" in content):
        closed += "</think>"
    thought, reply = thought_and_reply({"role": "assistant", "content": closed})
    if reply == content:
        return message
    return message | {"content": reply.lstrip(), "reasoning_content": thought.strip()}


def find_stop(text: str, stops: Iterable[str], starts_in_thought: bool) -> int | None:
    """Where the first of an agent's stop texts begins. Within a thought, only one that names its tag counts."""
    spans = _reply_spans(text, starts_in_thought)
    positions = []
    for stop in stops:
        if names_a_tag(stop):
            positions.append(text.find(stop))
            continue
        for start, end in spans:
            if start > 0 and stop.isspace():  # the blank lines after a thought are no part of the reply
                start = end - len(text[start:end].lstrip())
            positions.append(text.find(stop, start, end))
    return min((index for index in positions if index >= 0), default=None)


def names_a_tag(stop: str) -> bool:
    """Whether a stop text holds `<think>` or `</think>`, and so is meant to count within a thought."""
    return "think>" in stop


def _reply_spans(text: str, starts_in_thought: bool) -> list[tuple[int, int]]:
    """The bounds of the parts that lie outside of any thought."""
    if _HARMONY_START.match(text):
        header = _HARMONY_REPLY.search(text)
        return [(header.end(), len(text))] if header else []
    start = 0
    if starts_in_thought:
        if "</think>" not in text:
            return []
        start = text.index("</think>") + len("</think>")
    spans = []
    for thought in _THOUGHT.finditer(text, start):
        spans.append((start, thought.start()))
        start = thought.end()
    return [*spans, (start, len(text))]
