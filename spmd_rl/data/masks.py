"""Which of an assistant's text is not to be trained, by the keys that other trainers read."""

import itertools
from typing import Any

from spmd_rl.data.chat import PARTS, Malformed, Message
from spmd_rl.data.row_layouts import switch

_TRAINS = ("weight", "step_loss_mask", "loss_mask", "loss", "train", "training", "learn")  # OpenAI, slime, Axolotl...
_MASKS = ("masked", "mask")  # torchtune's
_UNSUPPORTED = ("train_detail", "loss_scale")


def is_trained(message: Message) -> bool:
    """Whether any of it is. Only an assistant's turn can be."""
    if message["role"] != "assistant":
        if asked := [key for key in ("loss", "train", "training") if key in message and switch(message[key], key)]:
            raise Malformed(f"`{asked[0]}` asks to train a turn of the {message['role']}, which is not supported")
        return False
    if len(message) == 2:  # a role and its text
        return True
    has_some = PARTS not in message or "tool_calls" in message or any(map(_is_wanted, message[PARTS]))
    return _is_wanted(message) and has_some


def untrained_spans(message: Message) -> list[tuple[int, int]]:
    """Of a trained turn's content."""
    parts = message.get(PARTS, ())
    shift = len(message["content"]) - sum(len(part["text"]) for part in parts)  # for an opener that we have put first
    bounds = itertools.pairwise(itertools.accumulate((len(part["text"]) for part in parts), initial=shift))
    spans = (span for span, part in zip(bounds, parts, strict=True) if not _is_wanted(part))
    return [(start if start > shift else 0, end) for start, end in spans]


def continued(begun: Message, rest: Message) -> Message:
    """One turn of the assistant from its beginning in a prompt, which is not trained, and the reply's."""
    parts = [{"text": begun["content"], "weight": 0}, *rest.get(PARTS, [{"text": rest["content"]}])]
    return begun | rest | {"content": begun["content"] + rest["content"], PARTS: parts}


def _is_wanted(holder: dict[str, Any]) -> bool:
    if unknown := [key for key in _UNSUPPORTED if holder.get(key) is not None]:
        raise Malformed(f"`{unknown[0]}` is not supported; give each turn or content part a `weight` of 0 or 1")
    given = (key for key in (*_TRAINS, *_MASKS) if holder.get(key) is not None)
    return all(switch(holder[key], key) != (key in _MASKS) for key in given)
