"""Turns rows into sequences to train on: one for SFT, a chosen and a rejected one for DPO.

A chat's ids are those of the template's own rendering of the whole chat. Templates may render a turn differently
once another follows it, so the assistant's turns are searched for in that text, and not rendered one by one.
"""

import bisect
import itertools
import os
import re
from dataclasses import dataclass, replace

import numpy as np

from spmd_rl.batch import Sequence
from spmd_rl.config import DataConfig
from spmd_rl.data import row_layouts
from spmd_rl.data.chat import Chat, Malformed, Messages
from spmd_rl.data.dataset import Dataset, blaming, chat_of, check_ids
from spmd_rl.data.readers import Row
from spmd_rl.data.tokenizer import Tokenizer

_MARK = "zq0MARK0qz"  # letters and digits pass through every filter of a template


@dataclass(frozen=True, eq=False, slots=True)
class Example:
    index: int  # of its row
    sequences: tuple[Sequence, ...]


@dataclass(frozen=True)
class _Text:
    text: str
    start: int = 0  # for plain text, where training begins
    chat: Chat | None = None
    turns: tuple[int, ...] = ()  # for a chat, the messages to train


def load_examples(
    config: DataConfig, tokenizer: Tokenizer, limit: int, pairs: bool = False, validation: bool = False
) -> Dataset[Example]:
    """Read, render and tokenize every row. Those that cannot be trained whole are dropped and counted."""
    examples, layout = Dataset[Example](config, validation), row_layouts.pair_of if pairs else row_layouts.example_of
    for rows in examples.read():
        found: list[tuple[Row, list[_Text]]] = []
        for row in rows:
            with blaming(row):
                if not pairs and row_layouts.is_bad_example(row.fields):
                    examples.dropped["whose `label` is false"] += 1
                    continue
                content = examples.content(row, layout, tokenizer)
                found.append((row, [_text(row, content.prompt, reply, tokenizer) for reply in content.replies]))
        texts = [each for _, sides in found for each in sides]
        encoded = iter(tokenizer.encode_with_ends([x.text for x in texts], [x.chat is not None for x in texts]))
        for row, sides in found:
            tokenized = [next(encoded) for _ in sides]
            if max(len(ids) for ids, _ in tokenized) > limit:
                examples.dropped[f"with more than {limit} tokens (--data.max-tokens, or the model's context)"] += 1
                continue
            with blaming(row):
                sequences = tuple(_sequence(x, *each, tokenizer) for x, each in zip(sides, tokenized, strict=True))
            check_ids(row, [int(each.tokens.max(initial=0)) for each in sequences], tokenizer.vocab_size)
            if not all(each.trained.any() for each in sequences):
                examples.dropped["with no reply to train on"] += 1
            elif pairs and np.array_equal(sequences[0].tokens, sequences[1].tokens):
                examples.dropped["whose two sides are equal"] += 1
            else:
                examples.keep(Example(row.index, sequences), sum(len(each.tokens) for each in sequences))
    return examples


def _text(row: Row, prompt: str | Messages, reply: str | Messages, tokenizer: Tokenizer) -> _Text:
    if isinstance(prompt, str):
        text, end = f"{prompt}{reply}", tokenizer.end_of_text
        result = _Text(text if text.endswith(end) else text + end, len(prompt))
    else:
        assert isinstance(reply, list)
        messages = [*prompt, *reply]
        # A first turn answers nothing. A weight of 0 is how OpenAI's files exempt a turn.
        turns = range(max(len(prompt), 1), len(messages))
        trained = tuple(i for i in turns if messages[i]["role"] == "assistant" and messages[i].get("weight") != 0)
        chat = _with_openers(chat_of(row, messages), tokenizer)
        result = _Text(tokenizer.render(chat, open_turn=False), 0, chat, trained)
    result.text.encode()
    return result


def _with_openers(chat: Chat, tokenizer: Tokenizer) -> Chat:
    """A reply that was sampled after an open `<think>` has only the closer. Not every template puts the opener back."""
    messages = list(chat.messages)
    for at, message in enumerate(messages):
        if message["role"] == "assistant" and "</think>" in (text := message["content"]) and "<think>" not in text:
            prompt = tokenizer.render(replace(chat, messages=messages[:at])) if at else ""
            turn = tokenizer.render(replace(chat, messages=messages[: at + 1]), open_turn=False)
            if prompt.rstrip().endswith("<think>") and not turn.startswith(prompt.rstrip()):
                messages[at] = message | {"content": prompt[prompt.rindex("<think>") :] + text}
    return replace(chat, messages=messages)


def _sequence(text: _Text, ids: list[int], ends: list[int], tokenizer: Tokenizer) -> Sequence:
    """`ends` has the character at which each token ends. A token that straddles the start of a reply is trained."""
    trained = np.zeros(len(ids), bool)
    if text.chat is None:
        trained[bisect.bisect_right(ends, text.start) :] = True
    else:
        for turn in text.turns:
            start = _start(text.text, text.chat, turn, tokenizer)
            first = bisect.bisect_right(ends, start)
            trained[first : _last_token(text, turn, start, ids, ends, tokenizer) + 1] = True
    trained[:1] = False
    return Sequence(np.array(ids, np.int64), trained)


def _start(whole: str, chat: Chat, turn: int, tokenizer: Tokenizer) -> int:
    """Where the model would take over: after as much of its generation prompt as the whole text has."""
    prompt = tokenizer.render(replace(chat, messages=chat.messages[:turn]))
    if whole.startswith(prompt):
        return len(prompt)
    marked = _marked(chat, turn - 1)
    asked, rest = (
        _after_mark(tokenizer.render(replace(chat, messages=marked[:turn]))),
        _after_mark(tokenizer.render(replace(chat, messages=marked), open_turn=False)),
    )
    common = re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([asked, rest]))  # <think> and <tool_call> share nothing
    return _place_of(rest[len(common) :], whole)


def _last_token(text: _Text, turn: int, start: int, ids: list[int], ends: list[int], tokenizer: Tokenizer) -> int:
    """The token that ends the turn, or for a template that has none, the last one of the turn's text."""
    assert text.chat is not None
    chat, first = text.chat, bisect.bisect_right(ends, start)
    if tokenizer.end_of_turn is not None:
        stops = (at for at in range(first, len(ids)) if ids[at] in tokenizer.stop_ids)
        reply = chat.messages[turn]["content"].rpartition("</think>")[2]  # the reasoning may have been dropped
        quoted = sum(reply.count(stop) for stop in tokenizer.stop_texts)
        return next(itertools.islice(stops, quoted, None), len(ids) - 1)
    alone = tokenizer.render(replace(chat, messages=chat.messages[: turn + 1]), open_turn=False)
    if not text.text.startswith(alone):
        raise Malformed("the chat template has no token that ends a turn, so the assistant's turns cannot be found")
    return bisect.bisect_right(ends, len(alone)) - 1


def _marked(chat: Chat, at: int) -> Messages:
    """The messages, with a mark at the end of one, but inside the white space that a template may trim."""
    content = chat.messages[at]["content"]
    stripped = content.rstrip()
    marked = chat.messages[at] | {"content": stripped + _MARK + content[len(stripped) :]}
    return [*chat.messages[:at], marked, *chat.messages[at + 1 :]]


def _after_mark(text: str) -> str:
    if _MARK not in text:
        raise Malformed("the chat template leaves out the message before one of the assistant's")
    return text.rpartition(_MARK)[2]


def _place_of(ending: str, whole: str) -> int:
    if not whole.endswith(ending):
        raise Malformed("cannot find the assistant's turns in the chat template's text")
    return len(whole) - len(ending)
