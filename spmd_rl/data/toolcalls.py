"""Tool calls as text: finding them in a model's reply, and writing them for a chat template that cannot."""

import contextlib
import json
import re
from typing import Any

from spmd_rl.data.chat import Malformed, Message, Messages, Tools, tool_call

_TAGGED = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)  # Hermes, Qwen, Nemotron
_UNTAGGED = re.compile(
    r'(?:<\|python_tag\|>|\[TOOL_CALLS\]|\A\s*(?=\{\s*"(?:name|type)"))(.*)', re.DOTALL
)  # Llama, Mistral
_XML_CALL = re.compile(r"\s*<function=([^<>\s]+)>(.*)</function>\s*", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^<>\s]+)>\n?(.*?)\n?(</parameter>|\Z)", re.DOTALL)
_INSTRUCTION = (
    'You can call these tools:\n{}\nTo call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>.'
)


def parse_reply(text: str, tools: Tools | None) -> Message:
    """The assistant's message, with any `tool_calls` taken out of its content. Raises `Malformed` on a broken call."""
    thought, closer, reply = text.rpartition("</think>")  # a call that is only thought of is none
    calls = []
    if tools and (tagged := _TAGGED.findall(reply)):
        if not tagged[-1][1]:
            raise Malformed("<tool_call> is not closed")
        calls, reply = [call for body, _ in tagged for call in _calls(body, tools)], _TAGGED.sub("", reply).rstrip()
    elif tools and (found := _UNTAGGED.search(reply)):
        calls, reply = _calls(found[1], tools), reply[: found.start()]
    return {"role": "assistant", "content": thought + closer + reply} | ({"tool_calls": calls} if calls else {})


def with_tools_spelled_out(messages: Messages, tools: Tools) -> Messages:
    """For a template that ignores `tools`: their schemas go into the system message."""
    instruction = _INSTRUCTION.format("\n".join(_json(tool["function"]) for tool in tools))
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": instruction}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{instruction}"}, *messages[1:]]


def with_calls_spelled_out(messages: Messages) -> Messages:
    """For a template that ignores `tool_calls`: calls become the assistant's text, and their results the user's."""
    plain: Messages = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"<tool_response>{message['content']}</tool_response>"
            earlier = [plain.pop()["content"]] if before and before["role"] == "tool" else []
            plain.append({"role": "user", "content": "\n".join([*earlier, result])})
        elif message.get("tool_calls"):
            calls = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in message["tool_calls"]]
            plain.append({"role": "assistant", "content": "\n".join(filter(None, [message["content"], *calls]))})
        else:
            plain.append(message)
    return plain


def _calls(body: str, tools: Tools) -> list[dict[str, Any]]:
    if xml := _XML_CALL.fullmatch(body):
        return [tool_call(xml[1], _xml_arguments(xml[1], xml[2], tools))]
    parsed, calls = _parsed(body), []
    for call in parsed if isinstance(parsed, list) and parsed else [parsed]:
        arguments = call.get("arguments", call.get("parameters", {})) if isinstance(call, dict) else None
        arguments = _parsed(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(arguments, dict) and isinstance(call.get("name"), str)):
            raise Malformed('a call must be a JSON object with a "name" and an object of "arguments"')
        calls.append(tool_call(call["name"], arguments))
    return calls


def _xml_arguments(name: str, body: str, tools: Tools) -> dict[str, Any]:
    """Values have no quotes in this form, so the tool's schema says which are text."""
    schema = next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name), None)
    arguments = {}
    for key, value, closer in _XML_ARGUMENT.findall(body):
        if not closer:
            raise Malformed(f"<parameter={key}> is not closed")
        arguments[key] = value
        if (schema or {}).get("properties", {}).get(key, {}).get("type") != "string":
            with contextlib.suppress(Malformed):
                arguments[key] = _parsed(value)
    return arguments


def _parsed(text: str) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a number")

    try:
        value = json.loads(text, parse_constant=refuse)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # half a surrogate pair, or 1e999
    except (ValueError, RecursionError) as error:
        raise Malformed(f"the call is not valid JSON: {error}") from None
    return value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
