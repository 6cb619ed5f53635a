"""The ids are those of the model's own tokenizer.json, whatever else its folder holds."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from spmd_rl import GRPO
from spmd_rl.config import DataConfig, ModelConfig
from spmd_rl.data.chat import Chat
from spmd_rl.data.encoding import Encoded, encode_texts
from spmd_rl.data.prompts import load_prompts
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.model.families import find_model

from support import runs, tiny
from support.ranks import on_ranks

TEXT = "What is 66 times seven?"


@pytest.fixture
def folder(tmp_path):
    return tiny.write_talker(tmp_path / "model", [TEXT])


@pytest.mark.parametrize("named", ["LlamaTokenizerFast", "Qwen2Tokenizer"])
def test_a_byte_level_file_is_read_as_it_is_whatever_class_is_named(folder, tmp_path, capsys, named):
    settings = json.loads((file := folder / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(settings | {"tokenizer_class": named, "legacy": True}))
    tiny.edit_config(folder, model_type="llama", architectures=["LlamaForCausalLM"])
    wanted = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids

    tokenizer = Tokenizer(find_model(ModelConfig(str(folder))))
    assert tokenizer.encode([TEXT], [True]) == [wanted]
    tokenizer.save(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").encode(TEXT, add_special_tokens=False) == wanted

    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": TEXT, "answer": 42}])
    GRPO.train(GRPO.options([*runs.spelled({"model.name": folder, "data.train": rows}), "--dry-run"]))
    assert f"user\n{TEXT}<|im_end|>" in capsys.readouterr().out


def test_a_dry_run_shows_what_the_ids_say(checkpoint, tmp_path, capsys):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "caf\u00e9", "answer": 1}])
    GRPO.train(GRPO.options([*runs.spelled({"model.name": checkpoint("llama"), "data.train": rows}), "--dry-run"]))
    assert "<s>caf<unk>[[" in capsys.readouterr().out


def test_a_mistral_folder_with_tekken_json_has_its_own_template(folder):
    tiny.edit_config(folder, model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=None)
    (folder / "tekken.json").write_text("{}")
    text = Tokenizer(find_model(ModelConfig(str(folder)))).render(Chat([{"role": "user", "content": "hi"}]))
    assert text == "<s><|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"


def train_backend(splitter, *added, normalizer=None, processor=None):
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer, backend.normalizer, backend.post_processor = splitter, normalizer, processor
    corpus = ["ab ab a b\n\n \n a. 17 's  \u00e9\u0301\t"]
    backend.train_from_iterator(corpus, trainers.BpeTrainer(special_tokens=["<unk>"], show_progress=False))
    backend.add_tokens([AddedToken("<l>", lstrip=True), "<a>", "<a>b", "   ", *added])
    return backend


def split_by(pattern):
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])


BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
BACKENDS = [
    train_backend(BYTES),
    train_backend(BYTES, processor=processors.ByteLevel(add_prefix_space=False, trim_offsets=True)),
    train_backend(pre_tokenizers.Sequence([pre_tokenizers.Digits(True), BYTES])),
    train_backend(split_by(PRETOKENIZE_REGEX), normalizer=normalizers.NFC()),
    train_backend(pre_tokenizers.Metaspace(prepend_scheme="first")),
    train_backend(BYTES, AddedToken("<r>", rstrip=True)),
    train_backend(BYTES, "a b"),
    train_backend(split_by(r"\n")),  # its tokens span words
    train_backend(pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    train_backend(None, normalizer=normalizers.Prepend("\u2581")),
]
PIECES = st.lists(st.sampled_from([*"ab   \n\t.17\u00e9\u0301\u00a0", "'s", "<l>", "<r>", "<a>"]), max_size=12).map(
    "".join
)


@given(PIECES, st.lists(PIECES, min_size=8, max_size=10))
def test_many_texts_get_the_ids_that_each_has_alone(shared, rests):
    texts = [shared + rest for rest in rests]
    for backend in BACKENDS:
        alone = [backend.encode(text) for text in texts]
        assert encode_texts(backend, texts, True) == [Encoded(x.ids, [end for _, end in x.offsets]) for x in alone]
        assert [encoded.ids for encoded in encode_texts(backend, texts, False)] == [x.ids for x in alone]


def peak_gib():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def memory_for_huge_texts(folder):
    tokenizer, huge = Tokenizer(find_model(ModelConfig(str(folder)))), "x y " * 4_000_000
    config = DataConfig(tiny.write_rows(folder / "rows.jsonl", [{"question": huge}, {"question": "short"}]))
    before = peak_gib()
    assert tokenizer.between_turns(Chat([{"role": "tool", "content": huge[:10_000_000]}]), 512) is None
    assert "dropped 1 with more than 512" in load_prompts(config, tokenizer, 512).describe()
    return peak_gib() - before


def test_a_huge_text_is_not_tokenized_to_learn_that_it_is_too_long(folder):
    assert on_ranks(1, memory_for_huge_texts, folder)[0] < 0.5  # tokenized, each would take gigabytes


def test_the_settings_fingerprint_tells_another_eos_token(folder):
    def load():
        return Tokenizer(find_model(ModelConfig(str(folder))))

    before = load()
    assert load().settings_fingerprint() == before.settings_fingerprint()
    file = folder / "tokenizer_config.json"
    other = "<|im_end|>" if before.end_of_text != "<|im_end|>" else "<|im_start|>"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token": other}))
    assert load().settings_fingerprint() != before.settings_fingerprint()
    assert load().fingerprint() == before.fingerprint()  # which stored runs have


def test_a_reward_sees_the_bounds_of_a_thought_that_special_tokens_mark(folder):
    stored = AutoTokenizer.from_pretrained(folder)
    stored.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    stored.save_pretrained(folder)
    tiny.edit_config(folder, vocab_size=len(stored))
    tokenizer = Tokenizer(find_model(ModelConfig(str(folder))))
    closed, unfinished = tokenizer.encode(["[THINK]What is[/THINK]66<|im_end|>", "[THINK]66"], [True, True])
    assert tokenizer.decode_reply(np.array(closed)) == "<think>What is</think>66"
    assert tokenizer.decode_reply(np.array(unfinished)) == "<think>66"
