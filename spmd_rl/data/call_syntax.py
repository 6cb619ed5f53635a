"""How a model writes a tool call, as read from the text that its chat template makes of one."""

import contextlib
import re
from dataclasses import dataclass, replace
from typing import Literal

import jinja2

from spmd_rl.data.channel_format import CALL_CLOSER, CALL_OPENER
from spmd_rl.data.chat import Chat, Malformed, Message, tool_call
from spmd_rl.data.template_capabilities import MARK, probe_tools
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.data.toolcalls import parse_reply

type Style = Literal["json", "qwen_xml", "glm_xml", "gemma"]  # of the arguments, under xgrammar's names

CALL_ID = "zq0id00qz"  # stands in a syntax's texts wherever the model makes up an id of nine letters or digits
_NAME = "zq0name0qz"
_QUESTION = "zq0question0qz"
_OPENING = re.compile(r".*(<tool_call>|<TOOLCALL>|<\|python_tag\|>|\[TOOL_CALLS\])|.*(\{)", re.DOTALL)
_ARGUMENTS: dict[Style, re.Pattern[str]] = {
    "json": re.compile(rf'\{{\s*"a":\s*"{MARK}"\s*\}}'),
    "qwen_xml": re.compile(rf"<parameter=a>\s*{MARK}\s*</parameter>"),
    "glm_xml": re.compile(rf"<arg_key>a</arg_key>\s*<arg_value>{MARK}</arg_value>"),
}


@dataclass(frozen=True)
class CallSyntax:
    """A turn of calls is `opening NAME middle ARGUMENTS`, then any `between NAME middle ARGUMENTS`, then `closing`."""

    opening: str
    middle: str
    closing: str
    between: str | None = None  # None if a turn has only one call
    style: Style = "json"


_HARMONY = CallSyntax("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", "")
_QUOTED = CallSyntax(f"{CALL_OPENER}call:", "", CALL_CLOSER, f"{CALL_CLOSER}{CALL_OPENER}call:", "gemma")
_SPELLED_OUT = CallSyntax('<tool_call>{"name": "', '", "arguments": ', "}</tool_call>")


def find_call_syntax(tokenizer: Tokenizer) -> CallSyntax:
    """The template's own syntax if `parse_reply` can read it, and else one that it can."""
    if tokenizer.has_token("<|channel|>"):
        return _HARMONY
    if tokenizer.has_token(CALL_OPENER):
        return _QUOTED
    single = _render_calls(tokenizer, 1)
    for style, pattern in _ARGUMENTS.items():
        parts = pattern.split(single)
        if len(parts) != 2:
            continue
        opening, _, middle = parts[0].partition(_NAME)
        syntax = CallSyntax(opening, middle, parts[1], style=style)
        parts = pattern.split(_render_calls(tokenizer, 2))
        if len(parts) == 3:
            return replace(syntax, between=parts[1].partition(_NAME)[0])
        return syntax
    return _SPELLED_OUT


def _render_calls(tokenizer: Tokenizer, count: int) -> str:
    """The text of so many calls in one turn, up to its end. It is "" unless they can be read back from it."""
    calls = [tool_call(_NAME, {"a": MARK}) | {"id": CALL_ID} for _ in range(count)]
    turn: Message = {"role": "assistant", "content": "", "tool_calls": calls}
    chat = Chat([{"role": "user", "content": _QUESTION}, turn], probe_tools())
    with contextlib.suppress(jinja2.TemplateError, Malformed):
        text = tokenizer.render(chat, open_turn=False).partition(_QUESTION)[2]
        opening = _OPENING.match(text.partition(_NAME)[0])
        if opening is None:
            return ""
        text = text[opening.start(opening.lastindex or 0) :]
        for stop in tokenizer.stop_texts:
            text = text.partition(stop)[0]
        found = parse_reply(text, probe_tools()).get("tool_calls", [])
        if [call["function"] for call in found] == [call["function"] for call in calls]:
            return text.rstrip()
    return ""
