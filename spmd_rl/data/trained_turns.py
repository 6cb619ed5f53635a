"""Renders a chat for training, and finds the tokens of the assistant's turns in it.

A chat's ids are those of the template's own rendering of the complete chat. Templates may render a turn differently
once another follows it, so the assistant's turns are searched for in that text, and not rendered one by one.
"""

import bisect
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from spmd_rl.data import loss_masks
from spmd_rl.data.channel_format import CALL_OPENER
from spmd_rl.data.chat import (
    PARTS,
    Chat,
    Malformed,
    Messages,
    Unusable,
    without_keys,
)
from spmd_rl.data.encoding import Encoded
from spmd_rl.data.portion import chat_of
from spmd_rl.data.readers import Row
from spmd_rl.data.template import KEPT_CLOSER
from spmd_rl.data.template_capabilities import MARK
from spmd_rl.data.tokenizer import Tokenizer

_TURN_ENDED_BEFORE_CALL = f"<turn|>\n{CALL_OPENER}"  # as Gemma 4's earlier templates write it
_IS_TRAINED = "zq0trained0qz"  # a temporary key, which follows a turn while the chat is arranged


@dataclass(slots=True)
class RenderedChat:
    text: str  # the template's text for `chat`, and then `closing`
    chat: Chat  # as it was given to the template
    turns: tuple[int, ...]  # the indices of the messages to train
    original: Chat  # as the row has it
    closing: str  # ends the last turn, where the template does not


def render_for_training(
    row: Row, prompt: Messages, reply: Messages, tokenizer: Tokenizer, is_scored: bool = False
) -> RenderedChat:
    """Render a prompt and its reply. Raises `Unusable` if the template would cut any of it.

    A chat that `is_scored` gets only the template's own text, since that is what a reward model reads in use.
    """
    messages = [*prompt, *reply]
    reply_start = len(prompt)
    if prompt and prompt[-1]["role"] == reply[0]["role"] == "assistant" and "tool_calls" not in prompt[-1]:
        messages = [*prompt[:-1], loss_masks.join_prefill(prompt[-1], reply[0]), *reply[1:]]
        reply_start -= 1
    # A chat's very first turn answers nothing, so it is not trained.
    turns = tuple(
        index for index in range(reply_start, len(messages)) if loss_masks.is_trained(messages[index]) and index > 0
    )

    original = chat_of(row, messages)
    chat, turns = _arrange(original, turns, tokenizer)
    if tokenizer.end_of_turn is None and tokenizer.ends_turns:
        _check_replies_apart(chat, turns)
    chat = tokenizer.restore_think_openers(chat)
    plain = chat
    chat = replace(chat, keeps_empty_thought=tokenizer.thinks_on_a_channel)
    closing = ""
    if len(chat.messages) - 1 in turns:
        chat = tokenizer.keep_last_reasoning(chat)
        closing = tokenizer.closing("tool_calls" in chat.messages[-1])
    text = tokenizer.render(chat, open_turn=False)
    tokenizer.check_complete(original, text)
    if tokenizer.thinks_on_a_channel and _TURN_ENDED_BEFORE_CALL in text:
        raise Unusable("in which the chat template ends a turn between its text and its calls")
    if is_scored:
        return RenderedChat(tokenizer.render(plain, open_turn=False), plain, turns, original, closing="")
    return RenderedChat(text + closing, chat, turns, original, closing)


def find_trained_tokens(rendered: RenderedChat, encoded: Encoded, tokenizer: Tokenizer) -> NDArray[np.bool_]:
    """Return [tokens] whether each belongs to a trained turn, and to no masked part of it."""
    ends = encoded.ends
    trained = np.zeros(len(encoded.ids), bool)
    for turn in rendered.turns:
        start = _find_turn_start(rendered, turn, tokenizer)
        first_token = bisect.bisect_right(ends, start)
        last_token = _find_last_token(rendered, turn, first_token, encoded, tokenizer)
        trained[first_token : last_token + 1] = True
        if PARTS in rendered.chat.messages[turn]:
            for begin, end in _find_masked_spans(rendered, turn, start, tokenizer):
                trained[bisect.bisect_right(ends, begin) : bisect.bisect_right(ends, end)] = False
    return trained


def _render(chat: Chat, messages: Messages, tokenizer: Tokenizer, open_turn: bool) -> str:
    """Render other messages with the tools and switches of `chat`."""
    return tokenizer.render(replace(chat, messages=messages), open_turn)


def _with_content(messages: Messages, index: int, content: str) -> Messages:
    return [*messages[:index], messages[index] | {"content": content}, *messages[index + 1 :]]


def _arrange(chat: Chat, turns: tuple[int, ...], tokenizer: Tokenizer) -> tuple[Chat, tuple[int, ...]]:
    """Return the chat with its turns split or joined as the template needs, and which of those turns to train."""
    if tokenizer.arrange(chat) is chat:
        return chat, turns
    tagged = [message | {_IS_TRAINED: index in turns} for index, message in enumerate(chat.messages)]
    arranged = tokenizer.arrange(replace(chat, messages=tagged)).messages
    turns = tuple(index for index, message in enumerate(arranged) if message.get(_IS_TRAINED))
    return replace(chat, messages=[without_keys(message, _IS_TRAINED) for message in arranged]), turns


def _check_replies_apart(chat: Chat, turns: tuple[int, ...]) -> None:
    """Where only the user's or a tool's header ends a turn, a trained turn would run on through a masked one."""
    for index, message in enumerate(chat.messages):
        if message["role"] == "assistant" and index not in turns and index - 1 in turns:
            raise Unusable("in which the chat template does not part a trained turn from a masked one")


def _find_turn_start(rendered: RenderedChat, turn: int, tokenizer: Tokenizer) -> int:
    """Find the character at which the model would take over: after as much of its generation prompt as is there."""
    chat = rendered.chat
    text = rendered.text.removesuffix(rendered.closing)
    prompt = _render(chat, chat.messages[:turn], tokenizer, open_turn=True)
    if text.startswith(prompt):
        return len(prompt)

    # The template renders the earlier turns differently now. So compare only what follows the previous message.
    marked = _mark_end_of(chat.messages, turn - 1)
    generation_prompt = _text_after_mark(_render(chat, marked[:turn], tokenizer, open_turn=True))
    rest = _text_after_mark(_render(chat, marked, tokenizer, open_turn=False))
    common = os.path.commonprefix([generation_prompt, rest])
    common = re.sub(r"<[^<>]*\Z", "", common)  # <think> and <tool_call> have no token in common
    from_turn_on = rest[len(common) :]
    if not text.endswith(from_turn_on):
        raise Unusable("whose assistant's turns cannot be found in the chat template's text")
    return len(text) - len(from_turn_on)


def _mark_end_of(messages: Messages, index: int) -> Messages:
    """Put `MARK` at the end of one message, but before the white space that a template may trim."""
    content = messages[index]["content"]
    stripped = content.rstrip()
    return _with_content(messages, index, stripped + MARK + content[len(stripped) :])


def _text_after_mark(text: str) -> str:
    if MARK not in text:
        raise Unusable("from which the chat template cuts the message before one of the assistant's")
    return text.rpartition(MARK)[2]


def _find_last_token(
    rendered: RenderedChat, turn: int, first_token: int, encoded: Encoded, tokenizer: Tokenizer
) -> int:
    """Find the token that ends the turn, or for a template that has none, the last one of the turn's text."""
    messages = rendered.chat.messages
    if not tokenizer.ends_turns:
        up_to_turn = _render(rendered.chat, messages[: turn + 1], tokenizer, open_turn=False)
        if not rendered.text.startswith(up_to_turn):
            raise Malformed("the chat template has no token that ends a turn, so the assistant's turns cannot be found")
        return bisect.bisect_right(encoded.ends, len(up_to_turn)) - 1

    stop_ids: list[int | None] = list(tokenizer.stop_ids)
    if turn + 1 < len(messages) and "tool_calls" not in messages[turn]:
        stop_ids.append(tokenizer.end_of_earlier_turn)
    reply = messages[turn]["content"].rpartition("</think>")[2]  # the reasoning may have been dropped
    quoted_stops = sum(reply.count(stop) for stop in tokenizer.stop_texts)
    for position in range(first_token, len(encoded.ids)):
        if encoded.ids[position] in stop_ids:
            if quoted_stops == 0:
                return position
            quoted_stops -= 1
    return len(encoded.ids) - 1


def _find_masked_spans(
    rendered: RenderedChat, turn: int, turn_start: int, tokenizer: Tokenizer
) -> Iterator[tuple[int, int]]:
    """Yield the characters of the rendered text at which each masked part of a turn begins and ends."""
    message = rendered.chat.messages[turn]
    content = message["content"].replace(KEPT_CLOSER, "</think>")
    for begin, end in loss_masks.masked_spans(message | {"content": content}):
        text_end = _locate_in_text(rendered, turn, end, tokenizer)
        if text_end is None:
            continue
        text_begin = None
        if begin > 0:
            text_begin = _locate_in_text(rendered, turn, begin, tokenizer)
        yield text_begin or turn_start, text_end


def _locate_in_text(rendered: RenderedChat, turn: int, offset: int, tokenizer: Tokenizer) -> int | None:
    """Find where an offset in a turn's content lies in the rendered text. None if the template has cut it out."""
    messages = rendered.chat.messages
    content = messages[turn]["content"].replace(KEPT_CLOSER, "</think>")

    # Templates trim white space, so the mark goes before the next other character, or after the last one.
    next_character = len(content) - len(content[offset:].lstrip())
    mark_offset = min(next_character, len(content.rstrip()))
    marked = content[:mark_offset] + MARK + content[mark_offset:]
    if KEPT_CLOSER in messages[turn]["content"]:
        marked = marked.replace("</think>", KEPT_CLOSER)
    text = _render(rendered.chat, _with_content(messages, turn, marked), tokenizer, open_turn=False)
    before_mark, mark, _ = text.partition(MARK)
    if not mark:
        return None
    if not rendered.text.startswith(before_mark):
        raise Unusable("whose masked parts cannot be found in the chat template's text")

    # Go back or forth over the white space between the mark and the offset, as far as the template has kept it.
    position = len(before_mark.removesuffix(content[offset:mark_offset]))
    spaces_after = os.path.commonprefix([content[mark_offset:offset], rendered.text[len(before_mark) :]])
    return position + len(spaces_after)
