"""Agents that use each part of the address through the official clients, which check every response against its type.

The policy is that of `test_address.py`: told to think, it does so briefly, and then sings until it is cut off.
"""

import json
import time
from pathlib import Path

import anthropic
import httpx
import openai
import pydantic
import pytest

ONE_PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="  # a PNG file
ASKED = [{"role": "user", "content": "double"}]
SINGS = {"model": "x", "messages": ASKED, "reasoning_effort": "low"}
FUNCTION = {"name": "double", "parameters": {"type": "object"}}
OTHER_FUNCTION = {"name": "final_result", "parameters": {"type": "object"}}


class Result(pydantic.BaseModel):
    n: int


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def play(row, base_url, api_key):
    address = {"base_url": base_url, "api_key": api_key, "max_retries": 0, "_strict_response_validation": True}
    globals()[row["kind"]](openai.OpenAI(**address), anthropic.Anthropic(**address), Path(row["notes"]))
    return 1


def assert_gradual(pieces):
    """`pieces` are texts, each with the time when it came."""
    assert len(pieces) > 3
    assert pieces[-1][1] - pieces[0][1] > 1
    return "".join(text for text, _ in pieces)


def choices(client, _, notes):
    response = client.chat.completions.create(**SINGS, n=3, logprobs=True, max_tokens=12)
    assert [choice.index for choice in response.choices] == [0, 1, 2]
    assert response.usage.completion_tokens == 36
    notes.write_text(json.dumps([[(x.token, x.logprob) for x in each.logprobs.content] for each in response.choices]))
    client.chat.completions.create(**SINGS | {"messages": [*ASKED, response.choices[1].message, *ASKED]}, max_tokens=2)


def chat_stream(client, *_):
    pieces = [[], []]
    thoughts = ["", ""]
    logprobs = []
    for chunk in client.chat.completions.create(**SINGS, n=2, logprobs=True, max_tokens=80, stream=True):
        (choice,) = chunk.choices
        thoughts[choice.index] += getattr(choice.delta, "reasoning_content", "")
        if choice.delta.content:
            pieces[choice.index].append((choice.delta.content, time.monotonic()))
        if choice.finish_reason:
            logprobs.append("".join(entry.token for entry in choice.logprobs.content))
    texts = [assert_gradual(each) for each in pieces]
    assert logprobs == [f"{thought}</think>{text}" for thought, text in zip(thoughts, texts, strict=True)]
    reply = {"role": "assistant", "content": texts[0]}
    client.chat.completions.create(**SINGS | {"messages": [*ASKED, reply, *ASKED]}, max_tokens=2)


def responses(client, *_):
    alike = {"model": "x", "reasoning": {"effort": "low"}, "include": ["message.output_text.logprobs"]}
    events = []
    for event in client.responses.create(**alike, input="double", max_output_tokens=80, stream=True):
        events.append((event, time.monotonic()))
    assert [event.sequence_number for event, _ in events] == list(range(len(events)))
    text = assert_gradual([(event.delta, at) for event, at in events if event.type == "response.output_text.delta"])
    first = events[-1][0].response
    assert (first.output_text, first.status, first.usage.output_tokens) == (text, "incomplete", 80)
    thought, message = first.output
    assert "".join(entry.token for entry in message.content[0].logprobs) == f"{thought.content[0].text}</think>{text}"

    second = client.responses.create(**alike, input="double", previous_response_id=first.id, max_output_tokens=12)
    references = [{"type": "item_reference", "id": item.id} for item in second.output]
    client.responses.create(**alike, input=[*ASKED, *first.output, *ASKED, *references, *ASKED], max_output_tokens=2)


def messages(_, client, __):
    alike = {"model": "x", "thinking": {"type": "adaptive"}, "system": [{"type": "text", "text": "sing"}]}
    with client.messages.stream(**alike, messages=ASKED, max_tokens=80) as stream:
        text = assert_gradual([(piece, time.monotonic()) for piece in stream.text_stream])
        first = stream.get_final_message()
    assert ([block.type for block in first.content], first.content[1].text) == (["thinking", "text"], text)
    assert (first.stop_reason, first.usage.output_tokens) == ("max_tokens", 80)
    chat = [*ASKED, {"role": "assistant", "content": first.content}, *ASKED]
    second = client.messages.create(**alike, messages=chat, max_tokens=80, stop_sequences=[*"12345", "~~~"])
    assert (second.stop_reason, second.stop_sequence) == ("stop_sequence", "~~~")


def retries(client, *_):
    """Of the episode's three calls, the first is tried many times."""
    tries = []
    http = openai.DefaultHttpxClient(event_hooks={"request": [tries.append]})
    hasty = client.with_options(timeout=0.2, max_retries=20, http_client=http)
    first = hasty.chat.completions.create(**SINGS, max_tokens=80, logprobs=True)
    assert len(tries) > 1
    retry = {"x-stainless-retry-count": "1"}  # as after a reply that was lost on its way
    again = client.chat.completions.create(**SINGS, max_tokens=80, logprobs=True, extra_headers=retry)
    assert again.choices == first.choices
    for _ in range(2):  # the same request is a new call, if the last one was answered
        client.chat.completions.create(**SINGS, max_tokens=2)
    with pytest.raises(openai.BadRequestError, match="has had its 3 calls"):
        client.chat.completions.create(**SINGS, max_tokens=2)


def comes_back_late(client, *_):
    """A plain client gives up, and tries again only when the turn is long complete."""
    request = {"json": SINGS | {"max_tokens": 40}, "headers": {"Authorization": f"Bearer {client.api_key}"}}
    url = f"{client.base_url}chat/completions"
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(url, **request, timeout=httpx.Timeout(5, read=0.2))
    client.chat.completions.create(**SINGS, max_tokens=80)
    assert httpx.post(url, **request, timeout=60).json()["usage"]["completion_tokens"] == 40
    client.chat.completions.create(**SINGS, max_tokens=2)


def long_turn(client, *_):
    began = time.monotonic()
    client.with_options(timeout=5).chat.completions.create(**SINGS, max_tokens=240)
    assert time.monotonic() - began > 6


def stops_reading(client, *_):
    for max_tokens in (60, 50):
        with client.chat.completions.create(**SINGS, max_tokens=max_tokens, stream=True) as chunks:
            next(chunk for chunk in chunks if chunk.choices[0].delta.content)


def forced_chat(client, *_):
    chat = {"model": "x", "messages": ASKED}
    tools = [{"type": "function", "function": each} for each in (FUNCTION, OTHER_FUNCTION)]
    named = {"type": "function", "function": {"name": "final_result"}}
    response = client.chat.completions.create(**chat, tools=tools, tool_choice=named, n=2, logprobs=True)
    for choice in response.choices:
        (call,) = choice.message.tool_calls
        assert (call.function.name, call.function.arguments) == ("final_result", '{"n": 4}')
        assert choice.logprobs.content[-1].logprob == 0  # only the end of the turn may follow
    with client.chat.completions.stream(**chat, response_format=Result, n=2) as stream:
        assert [choice.message.parsed for choice in stream.get_final_completion().choices] == [Result(n=4)] * 2
    (cut,) = client.chat.completions.create(**chat | with_schema({"type": "object"}), max_tokens=1).choices
    assert (cut.finish_reason, cut.message.content) == ("length", '{"n": 4}')


def forced_responses(client, *_):
    asked = {"model": "x", "input": "double"}
    tools = [each | {"type": "function", "strict": False} for each in (FUNCTION, OTHER_FUNCTION)]
    named = {"type": "function", "name": "final_result"}
    assert [x.name for x in client.responses.create(**asked, tools=tools, tool_choice=named).output] == ["final_result"]
    with client.responses.stream(**asked, text_format=Result) as stream:
        assert stream.get_final_response().output_parsed == Result(n=4)
    assert client.responses.create(**asked, text={"format": {"type": "json_object"}}).output_text == '{"n": 4}'


def forced_messages(_, client, __):
    chat = {"model": "x", "messages": ASKED, "max_tokens": 50}
    tools = [{"name": name, "input_schema": {}} for name in ("double", "final_result")]
    with client.messages.stream(**chat, tools=tools[1:], tool_choice={"type": "any"}) as stream:
        (call,) = stream.get_final_message().content
    assert (call.name, call.input) == ("final_result", {"n": 4})
    reply = client.messages.create(**chat, tools=tools, tool_choice={"type": "tool", "name": "double"})
    assert (reply.stop_reason, reply.content[0].name, reply.content[0].input) == ("tool_use", "double", {"n": 2})
    assert client.messages.parse(**chat, output_format=Result).parsed_output == Result(n=4)


def thinks_before_a_schema(client, *_):
    for choice in client.chat.completions.parse(**SINGS, response_format=Result, n=3).choices:
        assert (choice.message.reasoning_content[1:], choice.message.parsed) == ("mm", Result(n=4))


def refusals(client, claude, _):
    chat = {"model": "x", "messages": ASKED}
    tools = [{"type": "function", "function": FUNCTION}]
    for message, more in [
        ("`half`", {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "half"}}}),
        (
            "`multipleOf`: 3 at #/properties/not",
            with_schema({"properties": {"not": {"type": "number", "multipleOf": 3}}}),
        ),
        ("`not`", with_schema({"items": {"not": {"const": 1}}})),
        ("`required`", with_schema({"type": "object", "required": ["a"]})),
        ("other.json", with_schema({"$ref": "other.json"})),
        ("Circular", with_schema({"$ref": "#"})),
        ("Unsupported type", with_schema({"type": "nonsense"}) | {"stream": True}),
        ("Unclosed", with_schema({"type": "string", "pattern": "["})),
        ("nested too deeply", with_schema(json.loads('{"items": ' * 200 + "{}" + "}" * 200))),
        ("as `response_format`", {"extra_body": {"structured_outputs": {"regex": "a"}}}),
        ("top_logprobs", {"logprobs": True, "top_logprobs": 2}),
        ("from 1 to 128", {"n": 129}),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            client.chat.completions.create(**chat | more)
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{ONE_PIXEL}", "detail": "auto"}
    for message, more in [
        ("tools", {"tool_choice": "required"}),
        ("must not be empty", {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"enum": []}}}}),
        ("only functions", {"tools": [{"type": "web_search"}]}),
        ("only text", {"input": [{"role": "user", "content": [image]}]}),
        ("stored no response", {"previous_response_id": "resp_1"}),
        ("background", {"background": True}),
        ("has no room", {"input": "double " * 9999, "stream": True}),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            client.responses.create(**{"model": "x", "input": "double"} | more)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ONE_PIXEL}}
    for message, more in [
        ("no `tools`", {"tool_choice": {"type": "any"}}),
        (
            "'half'",
            {"tools": [{"name": "double", "input_schema": {}}], "tool_choice": {"type": "tool", "name": "half"}},
        ),
        ("`if`", {"output_config": {"format": {"type": "json_schema", "schema": {"if": {}}}}}),
        ("only text", {"messages": [{"role": "user", "content": [image]}]}),
        ("cannot be begun", {"messages": [*ASKED, {"role": "assistant", "content": "{"}]}),
        ("no `thread`", {"extra_body": {"thread": {"type": "continue", "previous_message_id": "msg_1"}}}),
        ("list of texts", {"stop_sequences": [["a"]]}),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=message) as refusal:
            claude.messages.create(**chat | more, max_tokens=9)
        assert refusal.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="sk-wrong").messages.create(**chat, max_tokens=9)
    client.chat.completions.create(**SINGS, max_tokens=2)
