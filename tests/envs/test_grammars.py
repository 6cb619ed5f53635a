"""A forced call is written as the model's own template writes one, and the reply is read back as such a call."""

import numpy as np
import pytest
import xgrammar

from spmd_rl.batch import Completion
from spmd_rl.data.chat import Chat, as_tools, tool_call
from spmd_rl.data.readers import Row
from spmd_rl.data.toolcalls import parse_reply
from spmd_rl.envs.chat_api import ChatCall
from spmd_rl.envs.constraints import read_constraint
from spmd_rl.envs.grammars import grammars_for
from spmd_rl.rollout.conversations import Budget, Conversations
from spmd_rl.rollout.sample import Context, Sample

from support import templates

PARAMETERS = {"properties": {"n": {"enum": [1, 22]}, "side": {"enum": ["up", "down"]}}, "required": ["n", "side"]}
TOOLS = as_tools([{"name": "move", "parameters": PARAMETERS}, {"name": "rest"}])
MOVE = tool_call("move", {"n": 22, "side": "up"})
ASKED = [{"role": "user", "content": "go"}]
ANSWER = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [[1], "a"]}}}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return templates.folders(tmp_path_factory)


def matcher_for(tokenizer, body, **switches):
    (prompt,) = tokenizer.encode([tokenizer.render_prompt(Chat(ASKED, TOOLS, switches))], [True])
    grammars = grammars_for(tokenizer)
    return grammars.new_matcher(grammars.write(read_constraint(body, TOOLS), np.array(prompt)))


def accepts(tokenizer, body, text, **switches):
    matcher = matcher_for(tokenizer, body, **switches)
    (ids,) = tokenizer.encode([text], [True])
    return all(matcher.accept_token(token) for token in [*ids, tokenizer.stop_ids[0]])


def walk(tokenizer, matcher, rng):
    """Any turn that the grammar allows, but for one that begins to think."""
    mask = xgrammar.allocate_token_bitmask(1, tokenizer.vocab_size)
    ids = []
    while not matcher.is_terminated():
        matcher.fill_next_token_bitmask(mask)
        ids.append(int(rng.choice(np.unpackbits(mask.numpy().view(np.uint8), bitorder="little").nonzero()[0])))
        assert matcher.accept_token(ids[-1])
        if any(opener in tokenizer.decode(ids, special=True) for opener in ("<think>", "analysis", "<|channel>")):
            matcher.reset()
            ids = []
    return tokenizer.decode_turn(ids)


@pytest.mark.parametrize(
    "family", ["QWEN3", "LLAMA3", "MISTRAL", "NEEDS_TOOLS", "GLM", "HARMONY", "GEMMA3", "GEMMA4", "QWEN35"]
)
def test_whatever_a_forced_call_may_be_is_read_as_a_valid_call(folders, family):
    _, tokenizer = folders(getattr(templates, family))
    rng = np.random.default_rng(0)
    names = set()
    for _ in range(12):
        message = parse_reply(walk(tokenizer, matcher_for(tokenizer, {"tool_choice": "required"}), rng), TOOLS)
        assert not message["content"].strip()
        for call in message["tool_calls"]:
            name, arguments = call["function"].values()
            names.add(name)
            assert (arguments == {}) == (name == "rest")
            assert name == "rest" or (arguments["n"] in (1, 22) and arguments["side"] in ("up", "down"))
    assert names == {"move", "rest"}


@pytest.mark.parametrize(
    ("family", "marker"),
    [("QWEN3", "<tool_call>"), ("MISTRAL", "[TOOL_CALLS]"), ("GLM", "<tool_call>"), ("QWEN35", "<tool_call>")],
)
def test_the_templates_own_calls_are_allowed_and_several_only_if_the_request_allows_them(folders, family, marker):
    _, tokenizer = folders(getattr(templates, family))
    turn = {"role": "assistant", "content": "", "tool_calls": [MOVE, MOVE]}
    text = tokenizer.render(Chat([*ASKED, turn], TOOLS), open_turn=False)
    text = text[text.index(marker) :].partition("<|im_end|>")[0].removesuffix("</s>")
    assert accepts(tokenizer, {"tool_choice": "required"}, text)
    assert not accepts(tokenizer, {"tool_choice": "required"}, text.replace("22", "2"))
    assert not accepts(tokenizer, {"tool_choice": "required", "parallel_tool_calls": False}, text)
    assert not accepts(tokenizer, {"tool_choice": {"type": "function", "function": {"name": "rest"}}}, text)


def test_a_model_may_reason_first_and_with_a_schema_may_still_call_its_tools(folders):
    _, qwen = folders(templates.QWEN3)
    call = '<tool_call>{"name": "rest", "arguments": {}}</tool_call>'
    for text in ("[1]", '<think>\nso {"</think>\n\n"a"', call):
        assert accepts(qwen, ANSWER, text)
    for text in ("", "[2]", "so [1]", "<think>[1]", "[1] so"):
        assert not accepts(qwen, ANSWER, text)
    assert not accepts(qwen, ANSWER, "<think>so</think>[1]", enable_thinking=False)
    assert not accepts(qwen, ANSWER | {"tool_choice": "none"}, call)
    assert not accepts(qwen, ANSWER | {"tool_choice": "required"}, "[1]")

    _, r1 = folders(templates.R1)  # whose prompt opens a thought
    assert accepts(r1, ANSWER, "so</think>\n[1]")
    assert not accepts(r1, ANSWER, "[1]")
    _, harmony = folders(templates.HARMONY)
    final = "<|channel|>final<|message|>[1]"
    assert accepts(harmony, ANSWER, final)
    assert accepts(harmony, ANSWER, f"<|channel|>analysis<|message|>so<|end|><|start|>assistant{final}")
    assert not accepts(harmony, ANSWER, "[1]")


def test_an_answer_that_looks_like_a_call_stays_an_answer(folders):
    _, tokenizer = folders(templates.QWEN3)
    sample = Sample(0, 200, False, [Context(np.zeros(0, np.int64))])
    conversations = Conversations(sample, Row(0, "", {}), tokenizer, Budget(9, 999, 9999))
    call = ChatCall.of({"messages": ASKED, "tools": TOOLS, "response_format": {"type": "json_object"}})
    answer = '{"name": "rest", "arguments": {}}'
    for text, is_call in [(answer, False), (f"<think>so</think>\n<tool_call>{answer}</tool_call>", True)]:
        (exchange,) = conversations.begin(call)
        (ids,) = tokenizer.encode([text + "<|im_end|>"], [True])
        message = conversations.answer(exchange, Completion(np.array(ids), np.zeros(len(ids), np.float32))).message
        assert ("tool_calls" in message, message["content"]) == (is_call, "" if is_call else answer)
