"""DeepSeek's and Kimi's tool calls, which stand in a section between special tokens. vLLM's parsers read them."""

from dataclasses import dataclass

from spmd_rl.data.chat import Malformed, Message, Messages, ToolCall, Value


@dataclass(frozen=True)
class _Syntax:
    parsers: tuple[str, ...]  # the first that reads all calls is right
    section_opener: str
    section_closer: str
    call_opener: str
    call_closer: str
    has_ids: bool = False  # which the model writes, and which its template repeats in the results


_DEEPSEEK = _Syntax(
    parsers=("deepseekv3_tool_parser:DeepSeekV3ToolParser", "deepseekv31_tool_parser:DeepSeekV31ToolParser"),
    section_opener="<\uff5ctool\u2581calls\u2581begin\uff5c>",
    section_closer="<\uff5ctool\u2581calls\u2581end\uff5c>",
    call_opener="<\uff5ctool\u2581call\u2581begin\uff5c>",
    call_closer="<\uff5ctool\u2581call\u2581end\uff5c>",
)
_KIMI = _Syntax(
    parsers=("kimi_k2_tool_parser:KimiK2ToolParser",),
    section_opener="<|tool_calls_section_begin|>",
    section_closer="<|tool_calls_section_end|>",
    call_opener="<|tool_call_begin|>",
    call_closer="<|tool_call_end|>",
    has_ids=True,
)


def read_section(reply: str) -> tuple[str, list[dict[str, Value]]] | None:
    """Return the reply without its section of calls, and each call's name, id and arguments as text.

    Return None if it has no section. Raises `Malformed` on a broken one, where a parser would just drop the call.
    """
    for syntax in (_DEEPSEEK, _KIMI):
        before, opener, rest = reply.partition(syntax.section_opener)
        if not opener:
            continue
        section, closer, after = rest.rpartition(syntax.section_closer)
        if not closer:
            raise Malformed("the section of tool calls is not closed")
        return before + after, _read_calls(syntax, section)
    return None


def _read_calls(syntax: _Syntax, section: str) -> list[dict[str, Value]]:
    from spmd_rl.compat.vllm_call_parsers import parse_calls  # noqa: PLC0415 - few runs need it

    markers = (syntax.section_opener, syntax.section_closer, syntax.call_opener, syntax.call_closer)
    count = section.count(syntax.call_opener)
    if count and count == section.count(syntax.call_closer):
        for parser in syntax.parsers:
            found = parse_calls(parser, markers, syntax.section_opener + section + syntax.section_closer)
            if len(found) == count:
                return [call._asdict() | {"id": call.id if syntax.has_ids else None} for call in found]
    raise Malformed("the section of tool calls has a call that cannot be read, or none")


def with_names_in_ids(messages: Messages) -> Messages:
    """Give the calls Kimi's ids, `functions.NAME:NUMBER`, since its template names the tool in no other way.

    They must have those of `with_call_ids` already. A result whose call is not among the messages keeps its own.
    """
    new_ids: dict[str, str] = {}
    taken: set[str] = set()
    rewritten: list[Message] = []
    for message in messages:
        if message.get("tool_calls"):
            calls = []
            for call in message["tool_calls"]:
                new_id = _choose_id(call, taken)
                taken.add(new_id)
                new_ids[call["id"]] = new_id
                calls.append(call | {"id": new_id})
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            message = message | {"tool_call_id": new_ids.get(message["tool_call_id"], message["tool_call_id"])}
        rewritten.append(message)
    return rewritten


def _choose_id(call: ToolCall, taken: set[str]) -> str:
    """Keep an id that has Kimi's form, unless an earlier call has it. Else count on from the earlier calls."""
    prefix = f"functions.{call['function']['name']}:"
    if call["id"].startswith(prefix) and call["id"] not in taken:
        return call["id"]
    number = len(taken)
    while f"{prefix}{number}" in taken:
        number += 1
    return f"{prefix}{number}"
