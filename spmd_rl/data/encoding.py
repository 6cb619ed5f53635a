"""Many texts through a tokenizer of the `tokenizers` library. Nothing is added, cut off or padded.

Most tokenizers cut a text before each word, and merge only within those pieces. For them we remember a word's ids,
which is several times as quick as asking again.
"""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping

from tokenizers import Encoding, Tokenizer, pre_tokenizers

type Encoded = tuple[list[int], list[int]]  # the ids, and if asked for, the character at which each one ends

BREAK = "\ufdd0"  # a noncharacter: within a token's text it keeps that from being the token, and gets no id itself
_WORD = re.compile(r".[^ ]*(?:(?<![\w!-~]) [^ ]*)*", re.DOTALL)  # ends where a space follows a letter, digit or sign
_ENDINGS = "".join(map(chr, range(ord("!"), ord("~") + 1))) + "\u00e9\u0416\u4e2d\u0663\u00bd"
_BEGINNINGS = "aZ7.'_\u00e9\u4e2d\u0301\U0001f600 \n\t"
_FEWEST_TEXTS, _MOST_WORDS, _LONGEST_WORD = 8, 2**16, 64


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._known = tokenizer, dict[str, Encoded]()

    def __call__(self, texts: list[str], with_ends: bool) -> list[Encoded]:
        if len(texts) < _FEWEST_TEXTS or not self.goes_by_words:
            return [_ids_and_ends(each, with_ends) for each in self._asked(texts)]
        if len(known := self._known) > _MOST_WORDS:
            known.clear()
        shared = "".join(_WORD.findall(os.path.commonprefix(texts))[:-1])  # such as a system prompt; it is one word
        words = [[shared, *_WORD.findall(text, len(shared))] for text in texts]
        new = list(set().union(*words).difference(known))
        known.update(zip(new, map(_ids_and_ends, self._asked(new)), strict=True))
        result = [_joined(each, known, with_ends) for each in words]
        for word in (word for word in new if len(word) > _LONGEST_WORD):
            del known[word]
        return result

    @functools.cached_property
    def goes_by_words(self) -> bool:
        """By a trial with every kind of character on either side of a space, and with every added token."""
        added = (token.content for token in self._tokenizer.get_added_tokens_decoder().values())
        pairs = (f"{last} {first}" for last, first in itertools.product(_ENDINGS, _BEGINNINGS))
        words = _WORD.findall(text := "".join([*pairs, *(f"a{token} a {token}a" for token in added)]))
        whole, *apart = self._asked([text, *words])
        is_cut = len(set(whole.word_ids)) == sum(len(set(each.word_ids)) for each in apart)  # or a rare pair may merge
        known = dict(zip(words, map(_ids_and_ends, apart), strict=True))
        return is_cut and _joined(words, known, True) == _ids_and_ends(whole)

    def _asked(self, texts: list[str]) -> list[Encoding]:
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        with _dropping_breaks(self._tokenizer) if any(BREAK in text for text in texts) else contextlib.nullcontext():
            return self._tokenizer.encode_batch(texts, add_special_tokens=False)


def _ids_and_ends(encoding: Encoding, with_ends: bool = True) -> Encoded:
    return encoding.ids, [end for _, end in encoding.offsets] if with_ends else []


def _joined(words: list[str], known: Mapping[str, Encoded], with_ends: bool) -> Encoded:
    ids = [token for word in words for token in known[word][0]]
    starts = zip(itertools.accumulate(map(len, words), initial=0), words, strict=False)
    return ids, [start + end for start, word in starts for end in known[word][1]] if with_ends else []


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
