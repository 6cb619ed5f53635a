"""A tokenizer in Python, as Kimi's is, against the `tokenizers` library with the same vocabulary."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizer

from spmd_rl.config import ModelConfig
from spmd_rl.data.encoding import BREAK, encode_texts, encode_with_own_code
from spmd_rl.data.tokenizer import Tokenizer as OurTokenizer
from spmd_rl.errors import UsageError
from spmd_rl.model.families import find_model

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


# Like Kimi's, it reads the tokens that its settings list, and reserved ones, but tells its base class of neither.
KEEPS_ITS_TOKENS = """
import re, shutil
from transformers import PreTrainedTokenizer

class OwnTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, added_tokens_decoder, **options):
        self.file = vocab_file
        self.words = [chr(code) for code in range(128)]
        for index in range(128, 132):
            token = added_tokens_decoder.get(index)
            self.words.append(token.content if token else f"<|reserved_token_{index}|>")
        super().__init__(**options)

    vocab_size = 132

    def get_vocab(self):
        return {word: index for index, word in enumerate(self.words)}

    def _tokenize(self, text):
        return re.findall("|".join(map(re.escape, self.words[128:])) + "|.", text, re.DOTALL)

    def _convert_token_to_id(self, token):
        return self.get_vocab().get(token, 0)

    def _convert_id_to_token(self, index):
        return self.words[index]

    def save_vocabulary(self, save_directory, filename_prefix=None):
        return (shutil.copy(self.file, save_directory),)
"""


def test_tokens_that_a_class_keeps_to_itself_are_escaped_and_exported(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(checkpoint("deepseek"), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    (folder / "tiktoken.model").touch()
    (folder / "own.py").write_text(KEEPS_ITS_TOKENS)
    listed = {"128": {"content": "[EOS]", "special": True}, "129": {"content": "<think>", "special": False}}
    settings = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
    settings |= {"eos_token": "[EOS]", "added_tokens_decoder": listed}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = OurTokenizer(find_model(ModelConfig(str(folder), trust_remote_code=True)))

    text = "<think><|reserved_token_131|>[EOS]"
    (result,) = tokenizer.as_text([{"role": "tool", "content": text}])
    assert tokenizer.encode([text, result["content"]], [True, True]) == [[129, 131, 128], list(text.encode())]

    tokenizer.save(tmp_path / "export")
    exported = AutoTokenizer.from_pretrained(tmp_path / "export", trust_remote_code=True)
    assert exported.encode(text, add_special_tokens=False) == [129, 131, 128]
