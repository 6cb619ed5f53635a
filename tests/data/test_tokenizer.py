"""The ids are those of the model's own tokenizer.json, whatever else its folder holds."""

import json
import re
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from spmd_rl import grpo
from spmd_rl.config import DataConfig, ModelConfig
from spmd_rl.data.chat import Chat
from spmd_rl.data.encoding import encoded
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
    grpo.train(grpo.options([*runs.spelled({"model.name": folder, "data.train": rows}), "--dry-run"]))
    assert f"user\n{TEXT}<|im_end|>" in capsys.readouterr().out


def test_a_dry_run_shows_what_the_ids_say(checkpoint, tmp_path, capsys):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "caf\u00e9", "answer": 1}])
    grpo.train(grpo.options([*runs.spelled({"model.name": checkpoint("llama"), "data.train": rows}), "--dry-run"]))
    assert "<s>caf<unk>[[" in capsys.readouterr().out


def test_a_mistral_folder_with_tekken_json_has_its_own_template(folder):
    tiny.edit_config(folder, model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=None)
    (folder / "tekken.json").write_text("{}")
    text = Tokenizer(find_model(ModelConfig(str(folder)))).render(Chat([{"role": "user", "content": "hi"}]))
    assert text == "<s><|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"


def trained_backend(splitter):
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = splitter, decoders.Fuse()
    backend.train_from_iterator(["ab ab a b\n\n"], trainers.BpeTrainer(special_tokens=["<unk>"], show_progress=False))
    backend.add_tokens([AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True), "<a>", "<a>b"])
    return backend


BACKENDS = [trained_backend(x) for x in (pre_tokenizers.ByteLevel(), pre_tokenizers.Metaspace(prepend_scheme="first"))]
PIECES = st.lists(st.sampled_from(["a", "b", " ", "\n", "\u00e9", "<l>", "<r>", "<a>"]), max_size=8).map("".join)


@given(st.sampled_from(BACKENDS), PIECES, st.lists(PIECES, min_size=8, max_size=10))
def test_texts_that_begin_alike_get_the_ids_that_each_has_alone(backend, shared, rests):
    alone = [backend.encode(shared + rest) for rest in rests]
    texts = [shared + rest for rest in rests]
    assert encoded(backend, texts, True) == [(x.ids, [end for _, end in x.offsets]) for x in alone]
    assert [ids for ids, _ in encoded(backend, texts, False)] == [x.ids for x in alone]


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
