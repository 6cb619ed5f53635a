"""Which tokens of a row SFT and DPO train."""

import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from spmd_rl.config import DataConfig, ModelConfig
from spmd_rl.data.chat import Chat
from spmd_rl.data.examples import load_examples
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.errors import UsageError
from spmd_rl.model.families import find_model

from support import tiny

# As Qwen3's does, it keeps reasoning only after the last user's turn, gives the last turn an empty one, and has tools.
FORGETFUL = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}{% set later = messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}"
    "<|im_start|>{{ m.role }}\n"
    "{% if m.role != 'assistant' %}{{ m.content | trim }}"
    "{% elif later %}{{ m.content.split('</think>')[-1] }}"
    "{% else %}{% if loop.last and '</think>' not in m.content %}<think></think>{% endif %}{{ m.content }}{% endif %}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
UNMARKED = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n\n{% endfor %}{{ 'assistant:\n' if add_generation_prompt }}"
)


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def test_a_template_that_drops_earlier_reasoning_keeps_its_own_ids_and_every_end_of_turn(folder_with, load, trained):
    messages = chat(
        "one ", "<think>a</think>first", "second", "<think>b</think>second", "three", "<think>c</think>third"
    )
    own = AutoTokenizer.from_pretrained(folder_with(FORGETFUL)[0]).apply_chat_template(messages)["input_ids"]
    assert load([{"messages": messages}], FORGETFUL)[0].sequences[0].tokens.tolist() == own
    replies = ["first<|im_end|>", "second<|im_end|>", "<think>c</think>third<|im_end|>"]
    assert trained({"messages": messages}, FORGETFUL) == replies

    pair = {"prompt": messages[:-1], "chosen": messages[-1:], "rejected": "no"}
    assert load([pair], FORGETFUL, pairs=True)[0].sequences[0].tokens.tolist() == own
    assert trained(pair, FORGETFUL, pairs=True) == [replies[-1:], ["<think></think>no<|im_end|>"]]


def test_a_rows_own_thinking_switch_decides_where_its_reply_begins(trained):
    row = {"messages": chat("q", "a", "q", "b"), "enable_thinking": False}
    assert trained(row, FORGETFUL) == ["a<|im_end|>", "b<|im_end|>"]


@given(
    st.lists(st.text("ab \n", min_size=1, max_size=5), min_size=2, max_size=7),
    st.sampled_from([tiny.CHATML, FORGETFUL]),
)
def test_no_users_token_is_trained_and_every_reply_is(trained, texts, template):
    messages = chat(*(text if i % 2 else f"U{text}U" for i, text in enumerate(texts)))
    found = [text.replace("<think></think>", "") for text in trained({"messages": messages}, template)]
    assert found == [f"{text}<|im_end|>" for text in texts[1::2]]


@pytest.mark.parametrize("reply", ["<think>hm</think>yes", "hm</think>yes"])
def test_a_generation_prompt_that_opens_the_thought_leaves_one_opener_and_one_closer(folder_with, load, trained, reply):
    row = {"messages": chat("q", reply), "enable_thinking": True}
    text = folder_with(tiny.CHATML)[1].decode(load([row])[0].sequences[0].tokens.tolist())
    assert (text.count("<think>"), text.count("</think>")) == (1, 1)
    assert trained(row) == ["hm</think>yes<|im_end|>"]


CALL = {"name": "add", "arguments": {"a": 1}}
WITH_TOOLS = {
    "openai": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "q"}]},
            {"role": "assistant", "content": None, "tool_calls": [{"function": CALL | {"arguments": '{"a": 1}'}}]},
            {"role": "tool", "content": "secret"},
            {"role": "assistant", "content": "done"},
        ],
        "tools": [{"type": "function", "function": {"name": "add", "description": "sums"}}],
    },
    "sharegpt": {
        "conversations": [
            {"from": role, "value": text}
            for role, text in {
                "human": "q",
                "function_call": json.dumps(CALL),
                "observation": "secret",
                "gpt": "done",
            }.items()
        ],
        "tools": '[{"name": "add", "description": "sums"}]',
    },
}


@pytest.mark.parametrize("template", [FORGETFUL, tiny.CHATML], ids=["knows tools", "ignores tools"])
@pytest.mark.parametrize("row", WITH_TOOLS.values(), ids=WITH_TOOLS)
def test_tool_calls_are_trained_and_the_schemas_and_results_are_only_shown(folder_with, load, trained, row, template):
    call, answer = trained(row, template)
    assert call == f"<tool_call>{json.dumps(CALL)}</tool_call><|im_end|>"
    assert answer.removeprefix("<think></think>") == "done<|im_end|>"
    assert re.search(
        "sums.*secret", folder_with(template)[1].decode(load([row], template)[0].sequences[0].tokens.tolist()), re.S
    )


def test_a_call_is_trained_from_its_start_where_the_generation_prompt_would_open_a_thought(trained):
    call, _ = trained(WITH_TOOLS["openai"] | {"enable_thinking": True})
    assert call.startswith("<tool_call>")


def test_odd_turns(trained):
    assert trained({"messages": chat("q", "a <|im_end|> b", "q")}) == ["a <|im_end|> b<|im_end|>"]
    assert trained({"messages": chat("q", "greeting", "q", "a")[1:]}) == ["a<|im_end|>"]
    assert trained({"messages": [x | {"weight": int(x["content"] == "b")} for x in chat("q", "a", "q", "b")]}) == [
        "b<|im_end|>"
    ]
    assert trained({"messages": chat("q", "a", "q", "b")}, UNMARKED) == ["a\n\n", "b\n\n"]


def test_text_and_completions_get_one_bos_and_one_eos(checkpoint, tmp_path):
    tokenizer = Tokenizer(find_model(ModelConfig(str(checkpoint("llama")))))
    rows = [{"text": "xy"}, {"text": "<s>xy</s>"}, {"prompt": "x", "completion": "y"}, {"messages": chat("x", "y")}]
    *plain, chatted = (
        x.sequences[0] for x in load_examples(DataConfig(tiny.write_rows(tmp_path / "a.jsonl", rows)), tokenizer, 99)
    )
    x, y = map(tiny.VOCABULARY.index, "xy")
    assert [each.tokens.tolist() for each in plain] == [[tiny.BOS, x, y, tiny.EOS]] * 3
    assert [each.trained.sum() for each in plain] == [3, 3, 2]
    assert np.flatnonzero(chatted.tokens == tiny.BOS).tolist() == [0]


def test_what_cannot_be_trained_is_dropped_whole_and_counted(load):
    rows = [
        {"prompt": "x" * 40, "completion": "y"},
        {"prompt": "x", "completion": "bad", "label": False},
        {"prompt": "x", "completion": "good", "label": True},
        {"messages": chat("q")},
    ]
    examples = load(rows, limit=30)
    assert [example.index for example in examples] == [2]
    for reason in ("1 with more than 30 tokens", "1 whose `label` is false", "1 with no reply to train on"):
        assert f"dropped {reason}" in examples.describe()
    with pytest.raises(UsageError, match="no rows left; dropped 1 whose two sides are equal"):
        load([{"prompt": "x", "chosen": "y", "rejected": "y"}], pairs=True)


def test_the_templates_spacing_follows_the_token_that_ended_a_turn(folder_with):
    tokenizer = folder_with(FORGETFUL)[1]
    between = tokenizer.between_turns(Chat(chat("next")), 100)
    assert tokenizer.decode(between, special=True) == "\n<|im_start|>user\nnext<|im_end|>\n<|im_start|>assistant\n"
