"""What a chat template can show, as probed by rendering small chats with marks in them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from spmd_rl.data.channel_format import THOUGHT_OPENER
from spmd_rl.data.chat import Message, Messages, Tools, tool_call

type Render = Callable[[Messages, Tools | None], str]  # gives the template's text, or "" if it refuses

MARK = "zq0MARK0qz"  # letters and digits pass through every filter of a template
ENDS_IN_EMPTY_THOUGHT = re.compile(r"<think>\s*</think>\s*\Z")
_OTHER_MARK = "zq0OTHER0qz"
_TOOL = "zq0tool0qz"
_RESULT = "zq0result0qz"
_SHORT_ID = "zq0id00qz"
_LONG_ID = "call_zq0long0qz"
_USER: Message = {"role": "user", "content": "Hello"}
EXCHANGE: Messages = [_USER, {"role": "assistant", "content": MARK}]


class CallSupport(Enum):
    """How a template takes tool calls."""

    IGNORED = auto()
    PLAIN = auto()
    WITH_IDS = auto()
    WITH_SHORT_IDS = auto()  # of nine letters or digits, as Mistral's insist
    WITH_NAMES_IN_IDS = auto()  # it shows a call's id and not its name, as Kimi's does


class SystemSupport(Enum):
    """When a template shows a system message that opens the chat."""

    ALWAYS = auto()
    IF_USER_IS_LAST = auto()  # within that last turn, as Mistral Nemo's does
    NEVER = auto()


@dataclass(frozen=True)
class Capabilities:
    """What a template shows, refuses or leaves out. Each comment says what it means if the value is true."""

    calls: CallSupport = CallSupport.IGNORED
    system: SystemSupport = SystemSupport.ALWAYS
    shows_tools: bool = False  # it renders the tools' schemas
    hides_definitions: bool = False  # it omits the definitions that a tool's schema points to with `$ref`
    takes_one_call: bool = False  # it shows at most one tool call in a turn
    names_results_by_calls: bool = False  # it labels a result with the name of the call before it
    has_results_within_turn: bool = False  # it shows a result only within the turn of its call, before that turn's text
    thought_key: str | None = None  # it shows reasoning only from this key, and in a form of its own
    takes_text_or_thought: bool = False  # it refuses a tool call that has both text and reasoning
    takes_one_system: bool = False  # it does not show two system messages in a row
    takes_later_system: bool = True  # it shows a system message in the middle of a chat
    ends_by_next_header: bool = False  # no token ends a reply but the next turn's header, as in GLM's
    needs_user_first: bool = False  # it does not show a greeting of the assistant before the user's first turn
    joins_users: bool = False  # it does not show two turns of the user in a row
    joins_replies: bool = False  # it does not show two turns of the assistant in a row
    refuses_user_after_result: bool = False  # it does not show a turn of the user right after a tool's result

    @property
    def shows_ids(self) -> bool:
        """Whether the model can tell by an id which call a result answers."""
        return self.calls not in (CallSupport.IGNORED, CallSupport.PLAIN) and not self.has_results_within_turn


def probe_tools() -> Tools:
    parameters = {"type": "object", "properties": {}}
    return [{"type": "function", "function": {"name": _TOOL, "description": "", "parameters": parameters}}]


def probe_capabilities(try_render: Render, has_tools: bool) -> Capabilities:
    """Probe a template, with or without tools in the chat, since some behave differently with them."""
    tools = probe_tools() if has_tools else None

    def render(*messages: Message) -> str:
        return try_render(list(messages), tools)

    def shows_both(*messages: Message) -> bool:
        """Whether the text has the first mark, and after it the other."""
        return _OTHER_MARK in render(*messages).partition(MARK)[2]

    shows_tools = _TOOL in try_render([_USER], probe_tools())
    if not render(*EXCHANGE):  # it refuses even this, so no other probe would tell anything
        return Capabilities(shows_tools=shows_tools)

    calls = _probe_calls(render)
    has_calls = calls is not CallSupport.IGNORED
    calling = _make_calls(_SHORT_ID, MARK)
    result = _make_result(_SHORT_ID)
    reply = _make_turn("assistant", "a")
    other_system = _make_turn("system", _OTHER_MARK)
    other_user = _make_turn("user", _OTHER_MARK)
    with_text = render(_USER, calling | {"content": _OTHER_MARK}, result)
    has_results_within_turn = has_calls and _OTHER_MARK in with_text.partition(_RESULT)[2]
    if has_results_within_turn and calls is CallSupport.PLAIN:  # it shows no id, but finds a result's name by one
        calls = CallSupport.WITH_IDS
    return Capabilities(
        calls=calls,
        system=_probe_system(render),
        shows_tools=shows_tools,
        hides_definitions=shows_tools and MARK not in try_render([_USER], _tools_with_definition()),
        takes_one_call=has_calls and not shows_both(_USER, _make_calls(_SHORT_ID, MARK, _OTHER_MARK)),
        names_results_by_calls=_TOOL in render(_USER, calling, _make_turn("tool", "a")).partition(MARK)[2],
        has_results_within_turn=has_results_within_turn,
        thought_key=_probe_thought_key(render),
        takes_text_or_thought=has_calls and not render(_USER, calling | {"content": "a", "thinking": "b"}),
        takes_one_system=not shows_both(_make_turn("system", MARK), other_system, _USER, reply),
        takes_later_system=shows_both(*EXCHANGE, other_system, _USER, reply),
        ends_by_next_header=render(*EXCHANGE).endswith(MARK),
        needs_user_first=not shows_both(_make_turn("assistant", MARK), other_user, reply),
        joins_users=not shows_both(_make_turn("user", MARK), other_user, reply),
        joins_replies=not shows_both(*EXCHANGE, _make_turn("assistant", _OTHER_MARK)),
        refuses_user_after_result=has_calls and not shows_both(_USER, calling, result, other_user),
    )


def _probe_calls(render: Callable[..., str]) -> CallSupport:
    text = render(_USER, _make_calls(_LONG_ID, MARK), _make_result(_LONG_ID))
    if MARK in text and _RESULT in text:
        if _LONG_ID in text and _TOOL not in text.partition(_USER["content"])[2]:
            return CallSupport.WITH_NAMES_IN_IDS
        return CallSupport.WITH_IDS if _LONG_ID in text else CallSupport.PLAIN
    text = render(_USER, _make_calls(_SHORT_ID, MARK), _make_result(_SHORT_ID))
    if MARK in text and _RESULT in text:
        return CallSupport.WITH_SHORT_IDS
    return CallSupport.IGNORED


def _probe_thought_key(render: Callable[..., str]) -> str | None:
    text = render(_USER, _make_turn("assistant", "a") | {"thinking": MARK})
    if MARK in text and "<think>" not in text:
        return "thinking"
    if THOUGHT_OPENER + MARK in render(_USER, _make_calls(_SHORT_ID, "a") | {"reasoning_content": MARK}):
        return "reasoning_content"
    tagged = f"<think>{MARK}</think>a"
    before, found, _ = render(_USER, _make_turn("assistant", tagged)).partition(tagged)
    if found and ENDS_IN_EMPTY_THOUGHT.search(before):  # it takes tags for text, as Kimi-K2-Thinking's does
        return "reasoning_content"
    return None


def _probe_system(render: Callable[..., str]) -> SystemSupport:
    system = _make_turn("system", _OTHER_MARK)
    if _OTHER_MARK in render(system, *EXCHANGE):
        return SystemSupport.ALWAYS
    if _OTHER_MARK in render(system, _USER):
        return SystemSupport.IF_USER_IS_LAST
    return SystemSupport.NEVER


def _tools_with_definition() -> Tools:
    tools = probe_tools()
    parameters = tools[0]["function"]["parameters"]
    parameters["properties"] = {"a": {"$ref": "#/$defs/A"}}
    parameters["$defs"] = {"A": {"type": "string", "enum": [MARK]}}
    return tools


def _make_turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _make_calls(call_id: str, *arguments: str) -> Message:
    calls = [tool_call(_TOOL, {"a": argument}) | {"id": call_id} for argument in arguments]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _make_result(call_id: str) -> Message:
    """Its name is not the call's, since Kimi's template shows a result's name though it hides a call's."""
    return {"role": "tool", "name": "a", "tool_call_id": call_id, "content": _RESULT}
