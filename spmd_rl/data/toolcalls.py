"""Tool calls as text: finding them in a model's reply, and writing them for a chat template that cannot."""

import json
import re

from spmd_rl.data.channel_format import read_quoted_calls
from spmd_rl.data.chat import Malformed, Message, Messages, ToolCall, Tools, Value, tool_call, without_keys
from spmd_rl.data.harmony import read_turn
from spmd_rl.data.schemas import AllowedValues, Schema, find_allowed
from spmd_rl.data.sectioned_calls import read_section

_TAGGED = re.compile(r"<(tool_call|TOOLCALL)>(.*?)(</\1>|\Z)", re.DOTALL)  # Hermes, Qwen, Nemotron
_ANNOUNCED = re.compile(r"<\|python_tag\|>|\[TOOL_CALLS\]")  # Llama, Mistral
_BARE = re.compile(r'\s*\{\s*(?:"type": ?"function",\s*)?"name"\s*:\s*"([^"]*)"(\s*,\s*"(?:arguments|parameters)")?')
_NAME_FIRST = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\](\w+))?\[ARGS\](.*)", re.DOTALL)  # Devstral
_XML_CALL = re.compile(r"\s*<function=([^<>\s]+)>(.*)</function>\s*", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^<>\s]+)>\n?(.*?)\n?(</parameter>|\Z)", re.DOTALL)
_KEYED_CALL = re.compile(r"\s*([\w.-]+)\s*(<arg_key>.*)?", re.DOTALL)  # GLM
_KEYED_ARGUMENT = re.compile(r"<arg_key>\s*(.*?)\s*(?:</arg_key>\s*<arg_value>(.*?))?(</arg_value>|\Z)", re.DOTALL)
_INSTRUCTION = (
    'You can call these tools:\n{}\nTo call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>.'
)
_PYTHON_CONSTANTS = {"None": "null", "True": "true", "False": "false"}  # which templates write for JSON's
_to_json = json.JSONEncoder(ensure_ascii=False).encode


def parse_reply(text: str, tools: Tools | None) -> Message:
    """Make the assistant's message, with any calls taken out of its text. Raises `Malformed` on a broken call."""
    calls = []
    harmony_turn = read_turn(text)
    if harmony_turn is not None:
        content = harmony_turn.content
        if tools:
            for name, arguments in harmony_turn.calls:
                calls.append(_read_json_call({"name": name, "arguments": arguments.strip() or {}}))
    elif tools:
        thought, closer, reply = text.rpartition("</think>")  # a call within the reasoning is not made
        reply, calls = _extract_calls(reply, tools)
        content = thought + closer + reply
    else:
        content = text

    message: Message = {"role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = calls
    return message


def with_tools_spelled_out(messages: Messages, tools: Tools) -> Messages:
    """Put the tools' schemas into the system message, for a template that ignores `tools`."""
    instruction = _INSTRUCTION.format("\n".join(_to_json(tool["function"]) for tool in tools))
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": instruction}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{instruction}"}, *messages[1:]]


def with_calls_spelled_out(messages: Messages) -> Messages:
    """Write calls as the assistant's text, and results as the user's, for a template that ignores `tool_calls`."""
    rewritten: Messages = []
    previous_role = None
    for message in messages:
        if message["role"] == "tool":
            text = f"<tool_response>{message['content']}</tool_response>"
            if previous_role == "tool":  # consecutive results share one turn
                text = rewritten.pop()["content"] + "\n" + text
            rewritten.append({"role": "user", "content": text})
        elif message.get("tool_calls"):
            lines = [f"<tool_call>{_to_json(call['function'])}</tool_call>" for call in message["tool_calls"]]
            if message["content"]:
                lines.insert(0, message["content"])
            rewritten.append(without_keys(message, "tool_calls") | {"content": "\n".join(lines)})
        else:
            rewritten.append(message)
        previous_role = message["role"]
    return rewritten


def _extract_calls(reply: str, tools: Tools) -> tuple[str, list[ToolCall]]:
    """Return the reply without its calls, and the calls."""
    section = read_section(reply) or read_quoted_calls(reply)
    if section is not None:
        return section[0], [_read_json_call(call) for call in section[1]]

    bodies = []
    tagged = _TAGGED.findall(reply)
    if tagged:
        last_tag, _, last_closer = tagged[-1]
        if not last_closer:
            raise Malformed(f"<{last_tag}> is not closed")
        bodies = [body for _, body, _ in tagged]
        reply = _TAGGED.sub("", reply).rstrip()
    elif _ANNOUNCED.search(reply):
        reply, *bodies = _ANNOUNCED.split(reply)
    elif _is_bare_call(reply, tools):
        bodies = [reply]
        reply = ""

    calls = []
    for body in bodies:
        calls += _read_calls(body, tools)
    return reply, calls


def _is_bare_call(reply: str, tools: Tools) -> bool:
    """Tell Llama's call, a bare JSON object, from an answer that happens to be an object with a name."""
    match = _BARE.match(reply)
    if match is None:
        return False
    name, arguments_key = match.groups()
    return bool(arguments_key) or _find_parameters(name, tools) is not None


def _read_calls(body: str, tools: Tools) -> list[ToolCall]:
    """Read the text that follows a call's marker, in any family's syntax."""
    match = _XML_CALL.fullmatch(body)
    if match:
        name, arguments = match.groups()
        return [_read_unquoted_call(name, _XML_ARGUMENT.findall(arguments), tools)]

    match = _KEYED_CALL.fullmatch(body)
    if match:
        name, arguments = match.groups(default="")
        if arguments or _find_parameters(name, tools) is not None:
            return [_read_unquoted_call(name, _KEYED_ARGUMENT.findall(arguments), tools)]

    match = _NAME_FIRST.fullmatch(body)
    if match:
        name, call_id, arguments = match.groups()
        return [_read_json_call({"name": name, "id": call_id, "arguments": arguments})]

    value = _parse_json(body)
    if isinstance(value, list) and value:
        return [_read_json_call(item) for item in value]
    return [_read_json_call(value)]


def _read_json_call(value: Value) -> ToolCall:
    arguments = None
    if isinstance(value, dict):
        arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = _parse_json(arguments)
    if not (isinstance(arguments, dict) and isinstance(value.get("name"), str)):
        raise Malformed('a call must be a JSON object with a "name" and an object of "arguments"')
    call = tool_call(value["name"], arguments)
    if isinstance(value.get("id"), str):
        call["id"] = value["id"]
    return call


def _read_unquoted_call(name: str, matches: list[tuple[str, str, str]], tools: Tools) -> ToolCall:
    """Read arguments whose values have no quotes, so that only the tool's schema says what types they have."""
    parameters = _find_parameters(name, tools) or {}
    arguments = {}
    for key, text, closer in matches:
        if not closer:
            raise Malformed(f"the argument {key:.60} is not closed")
        arguments[key] = _read_value(text, find_allowed(parameters, key))
    return tool_call(name, arguments)


def _find_parameters(name: str, tools: Tools) -> Schema | None:
    """Return the schema of a tool's parameters, or None if there is no such tool."""
    for tool in tools:
        if tool["function"]["name"] == name:
            return tool["function"].get("parameters") or {}
    return None


def _read_value(text: str, allowed: AllowedValues) -> Value:
    """Parse an unquoted value as JSON. If the schema allows text it stays text, unless it is an allowed null."""
    stripped = text.strip()
    for form in (text, stripped):
        if form in allowed.values:
            return form
    try:
        value = _parse_json(_PYTHON_CONSTANTS.get(stripped, stripped))
    except Malformed:
        return text
    if value is None and ("null" in allowed.types or None in allowed.values):
        return None
    if "string" in allowed.types:
        return text
    lists_texts = any(isinstance(choice, str) for choice in allowed.values)
    if lists_texts and allowed.types <= {"null"} and value not in allowed.values:
        return text  # a wrong choice, which the tool refuses as such
    return value


def _parse_json(text: str) -> Value:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a number")

    try:
        value = json.loads(text, parse_constant=refuse)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # raises on half a surrogate pair, or 1e999
    except (ValueError, RecursionError) as error:
        raise Malformed(f"the call is not valid JSON: {error}") from None
    return value
