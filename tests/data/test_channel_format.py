"""Gemma 4's turns: thoughts on a channel, calls with quoted strings, and results within the model's own turn."""

import numpy as np
import pytest
from transformers import AutoTokenizer

from spmd_rl.config import ModelConfig
from spmd_rl.data.chat import Chat, Malformed, as_tools, tool_call
from spmd_rl.data.picture_files import read_picture
from spmd_rl.data.picture_marks import mark_of, with_files
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.data.toolcalls import parse_reply
from spmd_rl.envs.drafts import Draft, read_draft
from spmd_rl.envs.thoughts import opens_thought
from spmd_rl.model.families import find_model

from support import seeing
from support.templates import GEMMA4, GEMMA4_TOKENS

TOOLS = as_tools([{"name": name, "description": "d", "parameters": {"properties": {}}} for name in ("add", "web.find")])
USER = {"role": "user", "content": "Go."}
CALLS = [
    tool_call("add", {"a": -1.5, "b": [1, 2], "c": {"-d": True}}),
    tool_call("web.find", {"n": "7", "q": 'a, b: {"c"}\n'}),
]
WRITTEN = (
    "<|tool_call>call:add{a:-1.5,b:[1,2],c:{-d:true}}<tool_call|>"
    '<|tool_call>call:web.find{n:<|"|>7<|"|>,q:<|"|>a, b: {"c"}\n<|"|>}<tool_call|>'
)
RESULTS = [{"role": "tool", "name": "add", "content": "one"}, {"role": "tool", "name": "web.find", "content": "two"}]
SHOWN = (
    'response:add{value:<|"|>one<|"|>}<tool_response|>'
    '<|tool_response>response:web.find{value:<|"|>two<|"|>}<tool_response|>'
)


@pytest.fixture
def tokenizer(folder_with):
    return folder_with(GEMMA4)[1]


def ids_of(tokenizer, text):
    return tokenizer.encode([text], [True])[0]


def test_a_sampled_turn_gives_its_thought_its_text_and_its_calls_with_their_types(tokenizer):
    ids = ids_of(tokenizer, f"<|channel>thought\nHm.<channel|>Let me see.{WRITTEN}<|tool_response>")
    assert ids[-1] in tokenizer.stop_ids
    text = tokenizer.decode_turn(ids)
    content = "<think>Hm.</think>Let me see."
    assert parse_reply(text, TOOLS) == {"role": "assistant", "content": content, "tool_calls": CALLS}
    assert read_draft(text[:-9], (), starts_in_thought=False, may_call=True) == Draft("Hm.", "Let me see.")
    ids = np.array(ids_of(tokenizer, "<|channel>thought\n6<channel|>7<turn|>"))
    assert tokenizer.decode_reply(ids) == "<think>6</think>7"


@pytest.mark.parametrize(
    "body", ["call:add{a:1}", "call:add{a:}<tool_call|>", "add{}<tool_call|>", "call:f{a:NaN}<tool_call|>"]
)
def test_a_broken_call_is_never_dropped(body):
    with pytest.raises(Malformed):
        parse_reply(f"{WRITTEN}<|tool_call>{body}", TOOLS)


@pytest.mark.parametrize("thinks", [False, True])
def test_results_go_on_within_the_models_turn_each_under_its_own_name(tokenizer, thinks):
    ids = tokenizer.between_turns(Chat(RESULTS, TOOLS, {"enable_thinking": thinks}), 1000)
    assert tokenizer.decode(ids, special=True) == SHOWN + "<|channel>thought\n" * thinks
    assert opens_thought(ids, tokenizer) == thinks


def test_a_rows_turns_are_trained_in_the_order_in_which_the_model_would_write_them(trained):
    calling = {"role": "assistant", "content": "<think>Hm.</think>Let me see.", "tool_calls": CALLS}
    nameless = [{"role": "tool", "content": result["content"]} for result in RESULTS]
    row = {"messages": [USER, calling, *nameless, {"role": "assistant", "content": "Done."}], "tools": TOOLS}
    first = f"<|channel>thought\nHm.\n<channel|>Let me see.{WRITTEN}<|tool_response>"
    assert trained(row | {"chat_template_kwargs": {"enable_thinking": True}}, GEMMA4) == [first, "Done.<turn|>"]


def test_without_thinking_the_last_reply_is_trained_after_the_very_prompt_that_sampling_has(tokenizer, load, trained):
    first, last = ({"role": "assistant", "content": text} for text in ("One.", "Two."))
    row = {"messages": [USER, first, USER, last]}
    ((sequence,),) = (example.sequences for example in load([row], GEMMA4))
    prompt = tokenizer.render(Chat([USER, first, USER]))
    assert prompt.endswith("<|turn>model\n<|channel>thought\n<channel|>")
    assert tokenizer.decode(sequence.tokens.tolist(), special=True).startswith(f"{prompt}Two.<turn|>")
    assert trained(row, GEMMA4) == ["One.<turn|>", "Two.<turn|>"]


def test_rows_that_an_earlier_template_would_train_in_a_wrong_format_are_dropped_and_counted(load):
    earlier = GEMMA4.replace("m.reasoning_content and", "m.reasoning_content and m.tool_calls and")
    earlier = earlier.replace("{% elif not state.is_open %}", "{% elif m.content or not state.is_open %}")
    done = {"role": "assistant", "content": "Done."}
    calling = {"role": "assistant", "content": "Let me see.", "tool_calls": CALLS}
    chats = [[USER, done], [USER, done | {"reasoning_content": "Hm."}], [USER, calling, *RESULTS, done]]
    examples = load([{"messages": chat, "tools": TOOLS} for chat in chats], earlier)
    assert len(examples) == 1
    assert "1 whose reasoning the chat template does not put on the thought channel" in examples.describe()
    assert "1 in which the chat template ends a turn between its text and its calls" in examples.describe()


def test_a_tools_picture_follows_its_result(tmp_path):
    folder = seeing.write_seeing_model("gemma4", tmp_path)
    hf = AutoTokenizer.from_pretrained(folder)
    hf.add_tokens(GEMMA4_TOKENS, special_tokens=True)
    hf.chat_template = GEMMA4
    hf.save_pretrained(tmp_path / "tokenizer")
    tokenizer = Tokenizer(find_model(ModelConfig(str(folder), tokenizer=str(tmp_path / "tokenizer"))))
    file = read_picture(seeing.noise(0))
    result = with_files([{"role": "tool", "name": "add", "content": f"{mark_of(file)}a map"}], [file])
    text = tokenizer.render(Chat([USER, {"role": "assistant", "content": "", "tool_calls": CALLS[:1]}, *result], TOOLS))
    (ids,) = tokenizer.encode([text[text.index("a map") :]], [True])
    assert tokenizer.decode(ids, special=True).endswith("<tool_response|><|image><64 picture tokens><image|>")
