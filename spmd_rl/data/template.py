"""A model's chat template, with what trials show of its habits."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import jinja2

from spmd_rl.compat import quick_chat_template
from spmd_rl.data.chat import (
    REASONING_KEYS,
    Chat,
    Malformed,
    Message,
    Messages,
    Tools,
    as_tools,
    thought_and_reply,
    tool_call,
)
from spmd_rl.data.toolcalls import with_call_ids, with_calls_spelled_out, with_tools_spelled_out

MARK = "zq0MARK0qz"  # letters and digits pass through every filter of a template
KEPT_CLOSER = "zq0CLOSER0qz"  # becomes a `</think>` that the template has not seen, and so has not cut at
EXCHANGE: Messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": MARK}]
_PROBE = as_tools([{"name": "zq0tool0qz", "description": "", "parameters": {"type": "object", "properties": {}}}])


class _Calls(Enum):
    """How a template takes tool calls."""

    IGNORED = auto()
    PLAIN = auto()
    WITH_IDS = auto()
    WITH_SHORT_IDS = auto()  # of nine letters or digits, as Mistral's insist


class Template:
    def __init__(self, tokenizer: Any, thinking: bool | None) -> None:
        self._hf, self._switches = tokenizer, {} if thinking is None else {"enable_thinking": thinking}
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
        self._calls = functools.cache(self._try_calls)

    def render(self, chat: Chat, open_turn: bool = True) -> str:
        """By default up to where the assistant's next turn begins."""
        messages, tools = chat.messages, chat.tools
        if reserved := self._reserved.intersection(chat.switches):
            raise Malformed(f"`{min(reserved)}` is not supported in `chat_template_kwargs`")
        if self._has_thoughts_apart:
            messages = [_with_thought_apart(each) if each["role"] == "assistant" else each for each in messages]
        if tools and not self._knows_tools:
            messages, tools = with_tools_spelled_out(messages, tools), None
        if any(each["role"] == "tool" or "tool_calls" in each for each in messages):
            if (calls := self._calls(bool(tools))) is _Calls.IGNORED:
                messages = with_calls_spelled_out(messages)
            elif calls is not _Calls.PLAIN:
                messages = with_call_ids(messages, only_short=calls is _Calls.WITH_SHORT_IDS)
        return self._applied(messages, tools, open_turn, chat.switches).replace(KEPT_CLOSER, "</think>")

    def after_a_reply(self, following: Chat) -> str:
        """The text from the end of the assistant's words to where it speaks again."""
        needs_tools = following.tools and (self._calls(True) != self._calls(False) or not self._tried(EXCHANGE))
        tools = following.tools if needs_tools else None
        before, first = EXCHANGE, following.messages[0] if following.messages else EXCHANGE[0]
        if first["role"] == "tool" and self._names_results_by_calls:
            call = tool_call(first.get("name") or "tool", {"a": MARK})
            before = [EXCHANGE[0], {"role": "assistant", "content": "", "tool_calls": [call]}]
        text = self.render(Chat([*before, *following.messages], tools, following.switches))
        if MARK not in text:
            raise Malformed("the chat template leaves out the assistant's earlier turns")
        return text.partition(MARK)[2]

    def ending(self) -> str:
        """What it puts after a last reply."""
        _, found, after = (self._tried(EXCHANGE) or self._tried(EXCHANGE, _PROBE)).rpartition(MARK)
        return after if found else ""

    @functools.cached_property
    def _quickly(self) -> Callable[[Messages, bool], str | None]:
        return quick_chat_template.renderer(self._hf, self._switches)

    @functools.cached_property
    def _has_thoughts_apart(self) -> bool:
        """Whether it shows reasoning only from a key `thinking`, and in a form of its own."""
        text = self._tried([EXCHANGE[0], {"role": "assistant", "content": "a", "thinking": MARK}])
        return MARK in text and "<think>" not in text

    @functools.cached_property
    def _names_results_by_calls(self) -> bool:
        call = {"role": "assistant", "content": "", "tool_calls": [tool_call("zq0tool0qz", {"a": MARK})]}
        text = self._tried([EXCHANGE[0], call, {"role": "tool", "content": "a"}])
        return MARK in text and "zq0tool0qz" in text.partition(MARK)[2]

    @functools.cached_property
    def _knows_tools(self) -> bool:
        return "zq0tool0qz" in self._tried(EXCHANGE[:1], _PROBE)

    def _try_calls(self, has_tools: bool) -> _Calls:
        for call_id, form in (("call_zq0long0qz", _Calls.WITH_IDS), ("zq0id00qz", _Calls.WITH_SHORT_IDS)):
            call = tool_call("zq0tool0qz", {"a": MARK}) | {"id": call_id}
            result = {"role": "tool", "name": "zq0tool0qz", "tool_call_id": call_id, "content": "zq0result0qz"}
            messages: Messages = [EXCHANGE[0], {"role": "assistant", "content": "", "tool_calls": [call]}, result]
            if MARK in (text := self._tried(messages, _PROBE if has_tools else None)) and "zq0result0qz" in text:
                return form if call_id in text or form is _Calls.WITH_SHORT_IDS else _Calls.PLAIN
        return _Calls.IGNORED

    def _tried(self, messages: Messages, tools: Tools | None = None) -> str:
        """The template's text, or none if it refuses."""
        with contextlib.suppress(jinja2.TemplateError, TypeError):
            return "" if self._hf.chat_template is None else self._applied(messages, tools, False, {})
        return ""

    def _applied(self, messages: Messages, tools: Tools | None, open_turn: bool, switches: dict[str, Any]) -> str:
        if not (tools or switches) and (text := self._quickly(messages, open_turn)) is not None:
            return text
        more = self._switches | switches
        return self._hf.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=open_turn, **more)


def _with_thought_apart(message: Message) -> Message:
    thought, reply = thought_and_reply(message)
    bare = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return bare | {"content": reply.lstrip(), "thinking": thought.strip()} if thought.strip() else message
