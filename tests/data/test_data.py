"""The order of rows, rendering prompts, and checking a checkpoint."""

import json
import multiprocessing
import os
import random
import re
import shutil
import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from spmd_rl.batch import Sequence
from spmd_rl.config import DataConfig, ModelConfig
from spmd_rl.data.order import rows_of_step
from spmd_rl.data.prompts import load_prompts
from spmd_rl.data.readers import read_rows
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.errors import UsageError
from spmd_rl.model.families import find_model

from support import tiny

ROWS = [{"prompt": [{"role": "user", "content": f"caf\u00e9 {i}"}], "answer": str(i)} for i in range(3)]


def fields(source, validation=False):
    return [row.fields for row in read_rows(DataConfig(str(source), str(source)), validation)]


def test_the_built_in_task_holds_out_whole_pairs():
    train, val = (
        {
            frozenset(re.findall(r"\d+", row["prompt"][1]["content"]))
            for row in fields("addition", validation=validation)
        }
        for validation in (False, True)
    )
    assert not train & val
    assert len(train | val) == 12 * 13 // 2


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 5))
def test_each_epoch_has_every_row_once_whatever_the_global_generators_do(rows, batch, seed):
    order = [row for step in range(1, rows + 1) for row in rows_of_step(step, batch, rows, seed)]
    assert all(sorted(order[at : at + rows]) == list(range(rows)) for at in range(0, len(order), rows))
    random.seed(1)  # as vLLM does when it starts
    np.random.seed(1)
    assert rows_of_step(rows, batch, rows, seed) == order[-batch:]


@pytest.fixture
def model(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("qwen3"), tmp_path / "model")


def tokenizer_of(folder, thinking=None):
    return Tokenizer(find_model(ModelConfig(str(folder))), thinking)


def prompts_of(folder, rows, limit=500, **options):
    config = DataConfig(tiny.write_rows(folder / "rows.jsonl", rows), **options)
    return load_prompts(config, tokenizer_of(folder, config.thinking), limit)


def test_every_kind_of_prompt_has_exactly_one_bos(model):
    rows = [{"prompt": "plain"}, {"prompt": "<s>already"}, {"question": "asked"}, ROWS[0]]
    for prompt in prompts_of(model, rows):
        assert np.flatnonzero(prompt.ids == tiny.BOS).tolist() == [0]


def test_a_prompt_string_is_raw_text_and_a_question_is_a_chat(model):
    raw, asked = prompts_of(model, [{"prompt": "hi"}, {"question": "hi"}])
    assert (raw.text, asked.text) == ("hi", "<s><|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n")
    own = [{"role": "system", "content": "own"}, {"role": "user", "content": "hi"}]
    given, kept = prompts_of(model, [{"prompt": "hi"}, {"prompt": own}], system_prompt="ours")
    assert ([turn["content"] for turn in given.content], kept.content) == (["ours", "hi"], own)


def test_the_code_sets_questions_are_prompts_with_their_starter_code(model):
    rows = [
        {"problem_statement": "a"},
        {"description": "b", "public_tests": {"input": []}},
        {"question_content": "c", "starter_code": "def f():"},
    ]
    asked = [prompt.content[0]["content"] for prompt in prompts_of(model, rows)]
    assert asked == ["a", "b", "c\n\n```python\ndef f():\n```"]


def test_only_sampled_ids_are_trained_and_they_are_never_tokenized_again(model):
    chat = [{"role": role, "content": "ab"} for role in ("user", "assistant", "user")]
    (prompt,) = prompts_of(model, [{"prompt": chat}], thinking=True)
    a, b, ab = (tiny.VOCABULARY.index(token) for token in ("a", "b", "ab"))
    assert ab in prompt.ids
    sequence = Sequence.of(prompt.ids, [a, b, tiny.END_OF_TURN])
    assert sequence.tokens[sequence.trained].tolist() == [a, b, tiny.END_OF_TURN]

    closing = [tiny.VOCABULARY.index(character) for character in "</think>"]
    row = tokenizer_of(model).decode(Sequence.of(prompt.ids, closing).tokens.tolist())
    assert (row.count("<think>"), row.count("</think>")) == (1, 1)


def test_an_eos_that_is_also_the_padding_is_trained():
    assert [Sequence.of([2, 9], completion).trained.sum() for completion in ([5, 2], [5, 6, 7, 2])] == [2, 4]


def test_long_prompts_are_dropped_whole_and_counted(model):
    rows = [{"prompt": "x" * length} for length in (4, 10, 9)]
    loaded = prompts_of(model, rows, limit=10)
    assert [(prompt.row.index, len(prompt.ids)) for prompt in loaded] == [(0, 5), (2, 10)]
    assert "dropped 1 with more than 10" in loaded.describe()
    with pytest.raises(UsageError, match="no rows left; dropped 3 with more than 2 prompt tokens"):
        prompts_of(model, rows, limit=2)
    with pytest.raises(UsageError, match="has no rows"):
        prompts_of(model, [])


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (" ", "must be text or a list"),
        (7, "must be text or a list"),
        ([{"from": "narrator", "value": "hi"}], "message 1 of `prompt` has the role 'narrator'"),
        ([{"role": "assistant", "content": "ho"}], "ends with the assistant's turn"),
        ("\ud83d", "half of a surrogate pair"),
    ],
)
def test_a_bad_prompt_is_refused_by_line(model, prompt, message):
    with pytest.raises(UsageError, match=f"rows.jsonl, line 2: .*{message}"):
        prompts_of(model, [{"prompt": "fine"}, {"prompt": prompt}])


def test_a_turn_ends_on_any_token_that_the_files_or_the_template_name(model):
    assert tokenizer_of(model).stop_ids == [tiny.EOS, tiny.END_OF_TURN]
    (model / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    (model / "chat_template.jinja").unlink()
    assert tokenizer_of(model).stop_ids == [tiny.EOS, 7, 8]
    assert prompts_of(model, [{"question": "hi"}])[0].text == "hi"
    with pytest.raises(UsageError, match="needs a chat template"):
        prompts_of(model, ROWS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "its model type is 'gpt2'"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "the architecture"),
        (
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "layer_types": None},
            "sliding-window",
        ),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "RoPE of type 'dynamic'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantized weights"),
    ],
)
def test_a_model_that_we_would_compute_wrongly_is_refused_by_name(model, changes, message):
    tiny.edit_config(model, **changes)
    with pytest.raises(UsageError, match=message):
        find_model(ModelConfig(str(model)))


def test_missing_parts_of_a_checkpoint_name_their_flag(model):
    options = ModelConfig(str(model))
    with pytest.raises(UsageError, match=r"--model\.name: .*nowhere is not a folder"):
        find_model(ModelConfig(str(model / "nowhere")))
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UsageError, match=r"cannot read .*model\.safetensors"):
        find_model(options).weights()
    weights.unlink()
    with pytest.raises(UsageError, match=r"--model\.random-init"):
        _ = find_model(options).weight_files
    (model / "tokenizer.json").unlink()
    with pytest.raises(UsageError, match=r"--model\.tokenizer"):
        tokenizer_of(model)


def test_many_rows_wait_on_the_disk(model, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "none"))
    large = random.Random(0).randbytes(2**22).hex()  # which does not compress
    rows = [{"prompt": str(i), "note": f"{i}{large}" * (i % 30 == 0)} for i in range(300)]
    with pytest.raises(UsageError, match=r"no room for the rows .*TMPDIR"):
        prompts_of(model, rows)
    (tmp_path / "none").mkdir()
    prompts = prompts_of(model, rows)
    assert [prompts[i].text for i in (299, 0, -3, 7, 8)] == ["299", "0", "297", "7", "8"]
    assert prompts[270].row.fields == rows[270]


def test_rows_that_other_processes_read_keep_their_order_and_counts_and_the_first_error_is_told(model, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    rows = [{"question": "x" * 99 if i % 100 == 7 else f"{i} ab"} for i in range(6000)]
    prompts, own = prompts_of(model, [*rows, {"question": "z", "Level": 1}], 50), AutoTokenizer.from_pretrained(model)
    assert [prompt.row.index for prompt in prompts] == [i for i in range(6001) if i % 100 != 7]
    assert all(
        x.ids.tolist() == own.apply_chat_template(x.content, add_generation_prompt=True).input_ids for x in prompts
    )
    assert "dropped 60 with" in prompts.describe()
    assert "Level" in prompts.columns
    assert not multiprocessing.active_children()

    rows[5000], rows[5400] = {"question": ""}, "no object"
    with pytest.raises(UsageError, match="line 5001: `question` is empty"):
        prompts_of(model, rows)


def test_a_checkpoints_own_code_runs_only_when_asked_for(model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (model / "own.py").write_text(
        "import pathlib\nfrom transformers import PreTrainedTokenizerFast\n"
        f"pathlib.Path({str(mark := tmp_path / 'ran')!r}).touch()\n"
        "class Own(PreTrainedTokenizerFast): ...\n"
    )
    tiny.edit_config(model, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    settings = json.loads((model / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UsageError, match=r"runs only with --model\.trust-remote-code"):
        tokenizer_of(model)
    assert not mark.exists()
    assert Tokenizer(find_model(ModelConfig(str(model), trust_remote_code=True))).decode([5]) == "ab"
    assert mark.exists()


def test_a_tokenizer_in_kimis_files_loads_and_the_model_code_beside_it_never_runs(model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(model, tmp_path / "kimi")
    (folder / "tokenizer.json").rename(folder / "tiktoken.model")
    (folder / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n"
        "class Own(PreTrainedTokenizerFast):\n"
        "    @classmethod\n"
        "    def from_pretrained(cls, folder, **_):\n"
        "        return cls(tokenizer_file=f'{folder}/tiktoken.model', eos_token='</s>')\n"
    )
    (folder / "modeling.py").write_text("raise SystemExit('the code of the model ran')")
    tiny.edit_config(folder, auto_map={"AutoConfig": "modeling.Config"})
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    options = ModelConfig(str(model), tokenizer=str(folder), trust_remote_code=True)
    assert Tokenizer(find_model(options)).decode([5]) == "ab"
