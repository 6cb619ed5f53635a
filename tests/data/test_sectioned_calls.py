"""DeepSeek's and Kimi's tool calls: read by vLLM's parsers, and written by templates with those families' habits."""

import re

import pytest

from spmd_rl.config import ModelConfig
from spmd_rl.data.chat import Chat, Malformed, as_tools, tool_call
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.data.tool_rounds import with_ids_of
from spmd_rl.data.toolcalls import parse_reply
from spmd_rl.model.families import find_model

from support import tiny
from support.ranks import on_ranks
from support.templates import GEMMA4

TOOLS = as_tools([{"name": name, "parameters": {"properties": {"n": {"type": "integer"}}}} for name in "fg"])
CALLS = [("f", '{"n": 7}'), ("g", "{}")]


def token(words):
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


def deepseek(bodies, between=""):
    calls = between.join(token("tool call begin") + body + token("tool call end") for body in bodies)
    return token("tool calls begin") + calls + token("tool calls end")


def v3(calls):
    return deepseek([f"function{token('tool sep')}{name}\n```json\n{values}\n```" for name, values in calls], "\n")


def v3_1(calls):
    return deepseek([name + token("tool sep") + values for name, values in calls])


def kimi(calls):
    bodies = [f"functions.{name}:{i}<|tool_call_argument_begin|>{values}" for i, (name, values) in enumerate(calls)]
    section = "".join(f"<|tool_call_begin|>{body}<|tool_call_end|>" for body in bodies)
    return f"<|tool_calls_section_begin|>{section}<|tool_calls_section_end|>"


def parse_all(replies):
    results = []
    for reply in replies:
        try:
            results.append(parse_reply(reply, TOOLS))
        except Malformed as error:
            results.append(str(error))
    return results


def test_each_syntax_gives_its_calls_and_a_broken_one_is_never_dropped():
    whole = [f"Let me see.{syntax(CALLS)}" for syntax in (v3, v3_1, kimi)]
    broken = [syntax(calls) for syntax in (v3, v3_1, kimi) for calls in ([CALLS[0], ("g", '{"n": }')], [])]
    broken += [reply[:-3] for reply in whole]
    broken += [deepseek(["f"]), kimi(CALLS).replace("functions.g:1", "g")]
    thought = f"<think>{kimi(CALLS)}</think>No."
    ((first, second, third, thinking, *errors),) = on_ranks(1, parse_all, [*whole, thought, *broken])

    calls = [tool_call("f", {"n": 7}), tool_call("g", {})]
    assert first == second == {"role": "assistant", "content": "Let me see.", "tool_calls": calls}
    assert third == first | {"tool_calls": [calls[0] | {"id": "functions.f:0"}, calls[1] | {"id": "functions.g:1"}]}
    assert thinking == {"role": "assistant", "content": thought}
    assert [type(error) for error in errors] == [str] * len(broken)


_TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\nTURN<|im_end|>{% endfor %}"
# A call shows its id and not its name, and a result repeats that id. A message's name stands in the place of its role.
KIMI = "{% if tools %}{{ tools | tojson }}{% endif %}" + _TURNS.replace("m.role", "m.name or m.role").replace(
    "TURN",
    "{% if m.role == 'tool' %}From {{ m.tool_call_id }}: {% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}"
    "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}",
)
# It shows no schemas, and takes arguments only as text.
DEEPSEEK = _TURNS.replace(
    "TURN", "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name + c.function.arguments }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        (KIMI, [kimi(CALLS), "From functions.f:0: seven", "From functions.g:1: none"]),
        (
            DEEPSEEK,
            ["You can call these tools", '<tool_call>{"name": "f", "arguments": {"n": 7}}</tool_call>', "seven"],
        ),
    ],
    ids=["kimi", "deepseek"],
)
def test_a_rows_calls_are_written_so_that_they_can_be_read_back(checkpoint, tmp_path, template, wanted):
    tiny.write_tokenizer(tmp_path, template)
    tokenizer = Tokenizer(find_model(ModelConfig(str(checkpoint("deepseek")), tokenizer=str(tmp_path))))
    calls = [tool_call("f", {"n": 7}) | {"id": "call_1"}, tool_call("g", {})]
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_1", "content": "seven"},
        {"role": "tool", "content": "none"},
    ]
    text = tokenizer.render(Chat(messages, TOOLS))
    assert [part for part in wanted if part not in text] == []


def calling(*calls):
    calls = [tool_call(name, {}) | ({"id": call_id} if call_id else {}) for name, call_id in calls]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(text, **more):
    return {"role": "tool", "content": text, **more}


F_THEN_G = {"functions.f:0": "of f", "functions.g:1": "of g"}
ROUNDS = {
    "one id twice": (
        [calling(("f", "a"), ("g", "a")), result("of f", tool_call_id="a"), result("of g", tool_call_id="a")],
        F_THEN_G,
    ),
    "one id twice, with names": (
        [calling(("f", "a"), ("g", "a")), *(result(f"of {x}", tool_call_id="a", name=x) for x in "gf")],
        F_THEN_G,
    ),
    "by name": ([calling(("f", "a"), ("g", "b")), result("of g", name="g"), result("of f", name="f")], F_THEN_G),
    "by id first": ([calling(("f", "a"), ("g", "b")), result("of g"), result("of f", tool_call_id="a")], F_THEN_G),
    "by name first": ([calling(("f", None), ("g", None)), result("of g"), result("of f", name="f")], F_THEN_G),
    "by name, with other ids": (
        [calling(("f", "a"), ("g", "b")), *(result(f"of {x}", tool_call_id=x, name=x) for x in "gf")],
        F_THEN_G,
    ),
    "in two turns": ([calling(("f", None)), calling(("g", None)), result("of f"), result("of g")], F_THEN_G),
    "ids on the results alone": (
        [calling(("f", None), ("g", None)), result("of f", tool_call_id="a"), result("of g", tool_call_id="b")],
        F_THEN_G,
    ),
    "a reply in between": (
        [calling(("f", None), ("g", None)), result("of f"), {"role": "assistant", "content": "Wait."}, result("of g")],
        F_THEN_G,
    ),
    "a number that is taken": (
        [calling(("f", "functions.f:1")), result("first"), calling(("f", "z")), result("second")],
        {"functions.f:1": "first", "functions.f:2": "second"},
    ),
}


@pytest.mark.parametrize("case", ROUNDS)
def test_each_call_has_an_id_of_its_own_which_its_result_repeats(folder_with, case):
    messages, wanted = ROUNDS[case]
    text = folder_with(KIMI)[1].render(Chat([{"role": "user", "content": "Go."}, *messages], TOOLS))
    assert re.findall(r"<\|tool_call_begin\|>(.*?)<", text) == list(wanted)
    assert dict(re.findall(r"From (\S+): (.*?)<", text)) == wanted


@pytest.mark.parametrize(
    "case", ["one id twice, with names", "by name", "by id first", "by name first", "in two turns"]
)
def test_gemma_4_shows_no_ids_and_so_has_the_results_in_the_order_of_their_calls(folder_with, case):
    text = folder_with(GEMMA4)[1].render(Chat([{"role": "user", "content": "Go."}, *ROUNDS[case][0]], TOOLS))
    assert re.findall(r"response:(\w+)\{.*?(of \w)", text) == [("f", "of f"), ("g", "of g")]


def test_an_environments_results_get_the_ids_of_the_calls_that_they_name():
    calls = calling(("f", "functions.f:0"), ("g", "functions.g:1"))["tool_calls"]
    answers = with_ids_of(calls, [result("of g", name="g"), result("of f")])
    assert {answer["tool_call_id"]: answer["content"] for answer in answers} == F_THEN_G
