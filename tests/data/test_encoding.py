"""A tokenizer in Python, as Kimi's is, against the `tokenizers` library with the same vocabulary."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizer

from spmd_rl.data.encoding import BREAK, encode_texts, encode_with_own_code
from spmd_rl.errors import UsageError

END = "<\uff5cend\uff5c>"
PIECES = ["ab", "a", " ", "\n", "\u00e9", "\u4e2d", "\u6587", "\U0001f600", END, f"<{BREAK}{END[1:]}"]


class InPython(PreTrainedTokenizer):
    def __init__(self, backend):
        self.library = backend
        super().__init__(eos_token=END)

    @property
    def vocab_size(self):
        return self.library.get_vocab_size()

    def get_vocab(self):
        return self.library.get_vocab()

    def _tokenize(self, text):
        return self.library.encode(text).tokens

    def _convert_token_to_id(self, token):
        return self.library.token_to_id(token)

    def _convert_id_to_token(self, index):
        return self.library.id_to_token(index)


def train_library(pre_tokenizer):
    """Some of its tokens span characters, and some are parts of one."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=264, initial_alphabet=alphabet, special_tokens=[END], show_progress=False)
    backend.train_from_iterator(["ab ab \u4e2d\u6587 \u4e2d\u6587 \u00e9"], trainer)
    return backend


@pytest.fixture(scope="module")
def byte_level():
    backend = train_library(pre_tokenizers.ByteLevel(add_prefix_space=False))
    return backend, InPython(backend)


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_a_byte_level_tokenizer_in_python_has_the_librarys_ids_and_ends(byte_level, text):
    backend, in_python = byte_level
    assert [encode_with_own_code(in_python, text, with_ends=True)] == encode_texts(backend, [text], with_ends=True)


def test_another_kind_of_tokenizer_in_python_cannot_say_where_its_tokens_end():
    in_python = InPython(train_library(pre_tokenizers.Metaspace()))
    assert encode_with_own_code(in_python, "ab ab", with_ends=False).ids
    with pytest.raises(UsageError, match=r"needs a byte-level tokenizer, or one with a tokenizer\.json"):
        encode_with_own_code(in_python, "ab ab", with_ends=True)
