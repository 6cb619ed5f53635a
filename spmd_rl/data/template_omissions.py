"""Finds the parts of a chat that its rendered text lacks.

The text itself is searched for each part. But a short part may occur there by chance, and a call may have no text of
its own. So a chat of the same shape is rendered too, with a different mark for each part.
"""

import json
import re
from collections.abc import Iterator

from spmd_rl.data.chat import REASONING_KEYS, Chat, Message, Messages, tool_call
from spmd_rl.data.encoding import BREAK
from spmd_rl.data.picture_marks import split_at_marks

type Shape = tuple[tuple[str, bool, int], ...]  # for each message: its role, whether it has text, and how many calls

EARLIER_REASONING = "earlier turns' reasoning"  # which templates leave out on purpose
_LAST_REASONING = "the last turn's reasoning"
_CALL = "a tool call"
_KIND_BY_ROLE = {
    "system": "a system message",
    "user": "a user message",
    "assistant": "the assistant's text",
    "tool": "a tool's result",
}
_COMMANDS = re.compile(r"/(?:no_?)?think|/system_override")  # some templates obey these, and take them out


def find_omissions(chat: Chat, text: str) -> set[str]:
    """Return the kinds, in words, of the chat's parts that cannot be found in the text."""
    text = text.replace(BREAK, "")
    return {kind for kind, part in _parts(chat) if part not in text and not _is_in_other_form(part, text)}


def lacks_reasoning(chat: Chat, text: str) -> bool:
    """Tell whether the text lacks the reasoning of a turn before the last."""
    for message in chat.messages:
        if len(message) > 2 or "</think>" in message["content"]:
            return EARLIER_REASONING in find_omissions(chat, text)
    return False


def shape_of(messages: Messages) -> Shape:
    return tuple((message["role"], _has_text(message), len(message.get("tool_calls", ()))) for message in messages)


def make_marked_messages(shape: Shape) -> tuple[Messages, dict[str, str]]:
    """Make messages of this shape, and return them with the kind of part that each of their marks stands for."""
    kinds: dict[str, str] = {}

    def mark(kind: str) -> str:
        text = f"zq{len(kinds)}part0qz"
        kinds[text] = kind
        return text

    messages: Messages = []
    for role, has_text, call_count in shape:
        message: Message = {"role": role, "content": ""}
        if has_text:
            message["content"] = mark(_KIND_BY_ROLE[role])
        if call_count:
            message["tool_calls"] = [tool_call("tool", {"a": mark(_CALL)}) for _ in range(call_count)]
        messages.append(message)
    return messages, kinds


def _has_text(message: Message) -> bool:
    """Tell whether a message has any text besides its reasoning."""
    return bool(message["content"].rpartition("</think>")[2].strip())


def _parts(chat: Chat) -> Iterator[tuple[str, str]]:
    """Yield the kind and the text of everything that the model should see."""
    for number, message in enumerate(chat.messages, 1):
        if message["role"] == "assistant" and (len(message) > 2 or "</think>" in message["content"]):
            yield from _parts_of_reply(message, is_last=number == len(chat.messages))
        else:
            for piece in split_at_marks(message["content"]):  # a template may number the pictures
                yield _KIND_BY_ROLE[message["role"]], piece
    for tool in chat.tools or ():
        yield "a tool's schema", tool["function"]["name"]


def _parts_of_reply(message: Message, is_last: bool) -> Iterator[tuple[str, str]]:
    reasoning = _LAST_REASONING if is_last else EARLIER_REASONING
    thought, _, reply = message["content"].rpartition("</think>")
    if "<think>" in thought:
        before, _, thought = thought.partition("<think>")
        yield _KIND_BY_ROLE["assistant"], before
    yield reasoning, thought
    yield _KIND_BY_ROLE["assistant"], reply
    for key in REASONING_KEYS:
        if isinstance(message.get(key), str):
            yield reasoning, message[key]
    for call in message.get("tool_calls", ()):
        for text in _strings_in(call["function"]):
            yield _CALL, text


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _strings_in(item)


def _is_in_other_form(part: str, text: str) -> bool:
    """Tell whether the text has the part trimmed, quoted or with other spacing, as templates may show it."""
    part = part.replace(BREAK, "").strip()
    if part in text:
        return True
    quoted = json.dumps(part, ensure_ascii=False), json.dumps(part), repr(part)
    if any(form[1:-1] in text for form in quoted):
        return True
    unspaced = "".join(text.split())
    return all("".join(piece.split()) in unspaced for piece in _COMMANDS.split(part))
