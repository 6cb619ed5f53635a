"""Gemma 4's format of a turn: a thought on a channel, and calls whose strings stand between special tokens."""

import json
import re

from spmd_rl.data.chat import Malformed, Value

CHANNEL = "<|channel>"
THOUGHT_OPENER = f"{CHANNEL}thought\n"
THOUGHT_CLOSER = "<channel|>"
EMPTY_THOUGHT = THOUGHT_OPENER + THOUGHT_CLOSER
CALL_OPENER = "<|tool_call>"
CALL_CLOSER = "<tool_call|>"
END_OF_CALLS = "<|tool_response>"  # the model stops with it, and the results follow within its turn

_QUOTE = '<|"|>'
# transformers' own rule takes no key with a hyphen, and no space before a key, which a forced call may have.
_BARE_KEY = re.compile(r'([{,])\s*([^\s{}\[\],:"]+)\s*:')
_BEGUN_THOUGHT = re.compile(re.escape(CHANNEL) + r"(thought\n?)?")


def with_usual_tags(text: str) -> str:
    """Put the reasoning within <think>, as other families write it."""
    return _BEGUN_THOUGHT.sub("<think>", text).replace(THOUGHT_CLOSER, "</think>")


def with_empty_thought(chat: str, prompt: str) -> str:
    """Make a chat go on from its prompt. Some templates end that with an empty thought, which a chat then lacks."""
    header = prompt.removesuffix(EMPTY_THOUGHT)
    reply = chat.removeprefix(header)
    if not chat.startswith(header) or reply.startswith(CHANNEL):
        return chat
    return prompt + reply


def read_quoted_calls(reply: str) -> tuple[str, list[dict[str, Value]]] | None:
    """Return the reply without its calls, and each call's name and its arguments as JSON.

    Return None if it has no call in this format. Raises `Malformed` on a broken one.
    """
    rest, *parts = reply.split(CALL_OPENER)
    if not parts:
        return None
    calls = []
    for part in parts:
        body, closer, after = part.rpartition(CALL_CLOSER)
        if not closer:
            raise Malformed("a tool call is not closed")
        calls.append(_read_call(body))
        rest += after
    return rest.rstrip(), calls


def _read_call(body: str) -> dict[str, Value]:
    """The arguments are read by transformers' parser. vLLM's would give a number as text, and pass a broken call."""
    from transformers.utils.chat_parsing.content_parsers import parse_content  # noqa: PLC0415 - few runs need it

    header, brace, arguments = body.partition("{")
    prefix, _, name = header.strip().partition(":")
    if prefix != "call" or not name or not brace:
        raise Malformed("a call must be written as call:NAME{...}")
    pieces = (brace + arguments).split(_QUOTE)  # every second one is a string
    pieces[::2] = [_BARE_KEY.sub(r'\1"\2":', piece) for piece in pieces[::2]]
    try:
        values = parse_content(_QUOTE.join(pieces), "json", {"string_delims": [[_QUOTE, _QUOTE]]})
    except (ValueError, RecursionError):
        raise Malformed(f"the arguments of {name:.60} cannot be read") from None
    return {"name": name, "arguments": json.dumps(values)}
