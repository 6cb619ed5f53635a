"""Many texts through a tokenizer of the `tokenizers` library. Nothing is added, cut off or padded."""

import contextlib
import os
from collections.abc import Iterator

from tokenizers import Tokenizer, pre_tokenizers

type Encoded = tuple[list[int], list[int]]  # the ids, and if asked for, the character at which each one ends

BREAK = "\ufdd0"  # a noncharacter: within a token's text it keeps that from being the token, and gets no id itself
_FEWEST_TO_SHARE = 8


def encoded(tokenizer: Tokenizer, texts: list[str], with_ends: bool) -> list[Encoded]:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    with _dropping_breaks(tokenizer) if any(BREAK in text for text in texts) else contextlib.nullcontext():
        cut, (ids, ends) = _shared_beginning(tokenizer, texts) if len(texts) >= _FEWEST_TO_SHARE else (0, ([], []))
        encode = tokenizer.encode_batch if with_ends else tokenizer.encode_batch_fast
        rests = encode([text[cut:] for text in texts], add_special_tokens=False)
    return [(ids + x.ids, ends + [cut + end for _, end in x.offsets] if with_ends else []) for x in rests]


def _shared_beginning(tokenizer: Tokenizer, texts: list[str]) -> tuple[int, Encoded]:
    """Such as a system prompt, up to an added token, across which nothing merges. With its length in characters."""
    size = len(os.path.commonprefix(texts))
    first, added = tokenizer.encode(texts[0], add_special_tokens=False), tokenizer.get_added_tokens_decoder()
    ids, spans = first.ids, first.offsets
    shared = ((i, texts[0][start:end].strip()) for i, (start, end) in enumerate(spans) if end < size)
    at = max((i for i, text in shared if ids[i] in added and text == added[ids[i]].content), default=0)
    if at and tokenizer.encode(texts[0][spans[at][0] :], add_special_tokens=False).ids == ids[at:]:
        return spans[at][0], (ids[:at], [end for _, end in spans[:at]])
    return 0, ([], [])


@contextlib.contextmanager
def _dropping_breaks(tokenizer: Tokenizer) -> Iterator[None]:
    """Once the added tokens have been looked for."""
    usual = tokenizer.pre_tokenizer
    steps = [pre_tokenizers.Split(BREAK, "removed"), *([] if usual is None else [usual])]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    try:
        yield
    finally:
        tokenizer.pre_tokenizer = usual
