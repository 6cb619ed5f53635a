"""Encodes texts, and finds where each token ends. Nothing is added, cut off or padded."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer, pre_tokenizers
from transformers import PreTrainedTokenizerBase

from spmd_rl.errors import UsageError

# A Unicode noncharacter. Within the text of a special token it keeps that text from being read as the token.
# It gets no id itself.
BREAK = "\ufdd0"


@dataclass(slots=True)
class Encoded:
    ids: list[int]
    ends: list[int]  # the character of the text at which each token ends; empty unless it was asked for


def encode_texts(tokenizer: Tokenizer, texts: list[str], with_ends: bool) -> list[Encoded]:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    with contextlib.ExitStack() as stack:
        if any(BREAK in text for text in texts):
            stack.enter_context(_dropping_breaks(tokenizer))
        if not with_ends:
            encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            return [Encoded(encoding.ids, []) for encoding in encodings]
        encodings = tokenizer.encode_batch(texts, add_special_tokens=False)
        return [Encoded(encoding.ids, [end for _, end in encoding.offsets]) for encoding in encodings]


def encode_with_own_code(tokenizer: PreTrainedTokenizerBase, text: str, with_ends: bool) -> Encoded:
    """Encode through the tokenizer's class, which may do more than its backend does, or have none."""
    encoded = Encoded([], [])
    start = 0
    for piece in text.split(BREAK):
        has_offsets = with_ends and tokenizer.is_fast
        output = tokenizer(piece, add_special_tokens=False, return_offsets_mapping=has_offsets, verbose=False)
        encoded.ids += output["input_ids"]
        if has_offsets:
            encoded.ends += [start + end for _, end in output["offset_mapping"]]
        elif with_ends:
            encoded.ends += [start + end for end in _find_ends_by_bytes(tokenizer, piece, output["input_ids"])]
        start += len(piece) + len(BREAK)
    return encoded


def _find_ends_by_bytes(tokenizer: PreTrainedTokenizerBase, text: str, ids: list[int]) -> list[int]:
    """A byte-level vocabulary, such as Kimi's, spells each byte of a token with one letter. Added tokens are text."""
    added = tokenizer.added_tokens_decoder
    sizes = []
    for token_id, token in zip(ids, tokenizer.convert_ids_to_tokens(ids), strict=True):
        sizes.append(len(token.encode()) if token_id in added else len(token))
    text_bytes = np.frombuffer(text.encode(), np.uint8)
    if sum(sizes) != len(text_bytes):
        raise UsageError(
            "finding the replies needs a byte-level tokenizer, or one with a tokenizer.json; "
            "name one with --model.tokenizer"
        )
    characters_begun = np.cumsum(text_bytes >> 6 != 0b10)  # in UTF-8, those bits mark a character's later bytes
    return characters_begun[np.cumsum(sizes, dtype=int) - 1].tolist()


@contextlib.contextmanager
def _dropping_breaks(tokenizer: Tokenizer) -> Iterator[None]:
    """Make the pre-tokenizer remove every `BREAK`. It runs after the search for special tokens."""
    original = tokenizer.pre_tokenizer
    steps = [pre_tokenizers.Split(BREAK, "removed")]
    if original is not None:
        steps.append(original)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    try:
        yield
    finally:
        tokenizer.pre_tokenizer = original
