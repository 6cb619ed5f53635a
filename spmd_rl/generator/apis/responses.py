"""OpenAI's Responses API, in which a conversation is a list of items: messages, reasoning, calls and their results."""

import itertools
import json
import secrets
import time

from vllm.entrypoints.openai.responses import protocol

from spmd_rl.data.chat import Malformed, Messages, as_list
from spmd_rl.envs.chat_api import ChatCall, Reply
from spmd_rl.envs.drafts import Draft
from spmd_rl.envs.environment import Fields
from spmd_rl.generator.apis.dialect import as_chat_content, named_event

type StoredItems = dict[str, list[Fields]]  # by id: an item alone, or a response's whole conversation

_TEXT_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}  # by the type of the item that holds the text


class Responses:
    """A `Dialect`. `stored` has the episode's earlier responses, to which a request may refer."""

    def __init__(self, body: bytes, stored: StoredItems) -> None:
        self._asked = protocol.ResponsesRequest.model_validate(json.loads(body))  # which alters what it is given
        fields = json.loads(body)
        _refuse_unsupported(fields)
        self._stored = stored
        self._input = _resolve_input(fields, stored)
        self.call = ChatCall.of(_as_chat_request(fields, self._input))
        self._id = _new_id("resp")
        self._created_at = int(time.time())
        self._output: list[Fields] = []
        self._has_open_item = False  # whether the last of the output may get further text
        self._event_numbers = itertools.count()

    def respond(self, replies: list[Reply]) -> Fields:
        (reply,) = replies
        self.add_text(0, Draft.of(reply.message))
        self._complete_output(reply)
        return self._response(reply)

    def begin_stream(self, prompt_tokens: int) -> list[str]:
        return [self._event(name, response=self._response(None)) for name in ("created", "in_progress")]

    def add_text(self, choice: int, news: Draft) -> list[str]:
        events = []
        if news.reasoning:
            events += self._append("reasoning", news.reasoning)
        if news.content:
            events += self._append("message", news.content)
        return events

    def end_stream(self, replies: list[Reply]) -> list[str]:
        (reply,) = replies
        events = self._complete_output(reply)
        return [*events, self._event(_status(reply), response=self._response(reply))]

    def _complete_output(self, reply: Reply) -> list[str]:
        """Add all that follows the text, and store the response for later requests."""
        events = []
        calls = reply.message.get("tool_calls", ())
        if not calls and not self._is_open("message"):
            events += self._open("message")
        if self._is_open("message") and reply.logprobs:
            self._output[-1]["content"][0]["logprobs"] = reply.logprobs
        events += self._close("completed" if calls else _status(reply))
        for call in calls:
            events += self._add_call(call)
        if self._asked.store is not False:
            self._stored[self._id] = self._input + self._output
            self._stored.update({item["id"]: [item] for item in self._output})
        return events

    def _is_open(self, kind: str) -> bool:
        return self._has_open_item and self._output[-1]["type"] == kind

    def _append(self, kind: str, text: str) -> list[str]:
        events = []
        if not self._is_open(kind):
            events = self._open(kind)
        self._output[-1]["content"][0]["text"] += text
        return [*events, self._text_event("delta", delta=text)]

    def _open(self, kind: str) -> list[str]:
        """Begin an item of reasoning, or a message."""
        events = self._close("completed")
        item: Fields = {"type": kind, "status": "in_progress", "content": []}
        part: Fields = {"type": _TEXT_TYPES[kind], "text": ""}
        if kind == "reasoning":
            item |= {"id": _new_id("rs"), "summary": []}
        else:
            item |= {"id": _new_id("msg"), "role": "assistant"}
            part["annotations"] = []
        self._output.append(item)
        self._has_open_item = True
        events.append(self._item_event("added"))
        item["content"].append(part)
        return [*events, self._inner_event("content_part.added", content_index=0, part=part)]

    def _close(self, status: str) -> list[str]:
        if not self._has_open_item:
            return []
        self._has_open_item = False
        item = self._output[-1]
        item["status"] = status
        (part,) = item["content"]
        return [
            self._text_event("done", text=part["text"]),
            self._inner_event("content_part.done", content_index=0, part=part),
            self._item_event("done"),
        ]

    def _add_call(self, call: Fields) -> list[str]:
        name = call["function"]["name"]
        arguments = json.dumps(call["function"]["arguments"])
        item = {"type": "function_call", "id": _new_id("fc"), "call_id": call["id"], "name": name}
        item |= {"arguments": "", "status": "in_progress"}
        self._output.append(item)
        added = self._item_event("added")
        item |= {"arguments": arguments, "status": "completed"}
        return [
            added,
            self._inner_event("function_call_arguments.delta", delta=arguments),
            self._inner_event("function_call_arguments.done", name=name, arguments=arguments),
            self._item_event("done"),
        ]

    def _text_event(self, stage: str, **fields: object) -> str:
        (part,) = self._output[-1]["content"]
        if part["type"] == "output_text":
            fields["logprobs"] = part.get("logprobs", [])
        return self._inner_event(f"{part['type']}.{stage}", content_index=0, **fields)

    def _inner_event(self, kind: str, **fields: object) -> str:
        """An event about something within the last item."""
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _item_event(self, stage: str) -> str:
        return self._event(f"output_item.{stage}", output_index=len(self._output) - 1, item=self._output[-1])

    def _event(self, kind: str, **fields: object) -> str:
        return named_event({"type": f"response.{kind}", "sequence_number": next(self._event_numbers), **fields})

    def _response(self, reply: Reply | None) -> Fields:
        """The response so far, or with its `reply` the final one."""
        asked = self._asked
        response = protocol.ResponsesResponse(
            id=self._id,
            created_at=self._created_at,
            model=asked.model or "policy",
            status=_status(reply) if reply else "in_progress",
            usage=_usage(reply) if reply else None,
            output=[],
            instructions=asked.instructions,
            metadata=asked.metadata,
            previous_response_id=asked.previous_response_id,
            text=asked.text,
            tools=asked.tools,
            tool_choice=asked.tool_choice,
            parallel_tool_calls=self.call.may_call_several,
            background=False,
            service_tier="default",
            truncation="disabled",
            temperature=0,
            top_p=0,
            max_output_tokens=0,
        ).model_dump(mode="json", by_alias=True)
        # vLLM's type demands these three, which OpenAI's lets be null. The run decides them, and not the request.
        response |= {"temperature": None, "top_p": None, "max_output_tokens": asked.max_output_tokens}
        response |= {"output": self._output, "error": None}
        if response["status"] == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response


def _refuse_unsupported(fields: Fields) -> None:
    for name in ("background", "conversation"):
        if fields.get(name):
            raise Malformed(f"`{name}` is not supported; send the conversation as `input`, or a `previous_response_id`")
    for tool in fields.get("tools") or ():
        if tool.get("type") != "function":
            raise Malformed(f"a tool of the type {tool.get('type')!r:.60} is not supported, but only functions")


def _resolve_input(fields: Fields, stored: StoredItems) -> list[Fields]:
    """The request's items, with the stored ones in the place of their ids."""
    items = []
    if fields.get("previous_response_id"):
        items += _look_up(fields["previous_response_id"], stored)
    for item in as_list(fields["input"]):
        if isinstance(item, str):
            items.append({"role": "user", "content": item})
        elif item.get("type") in ("item_reference", None) and "role" not in item:
            items += _look_up(item["id"], stored)
        else:
            items.append(item)
    return items


def _look_up(id: str, stored: StoredItems) -> list[Fields]:
    if id not in stored:
        raise Malformed(f"this episode has stored no response or item with the id {id!r:.80}")
    return stored[id]


def _as_chat_request(fields: Fields, items: list[Fields]) -> Fields:
    """The same request as chat completions have it."""
    messages = _as_messages(items)
    if fields.get("instructions"):
        messages.insert(0, {"role": "system", "content": fields["instructions"]})
    tools = [{key: value for key, value in tool.items() if value is not None} for tool in fields.get("tools") or ()]
    alike = "model stream stop tool_choice parallel_tool_calls top_logprobs chat_template_kwargs structured_outputs"
    return {name: fields.get(name) for name in alike.split()} | {
        "messages": messages,
        "tools": tools,
        "response_format": (fields.get("text") or {}).get("format"),
        "max_tokens": fields.get("max_output_tokens"),
        "reasoning_effort": (fields.get("reasoning") or {}).get("effort"),
        "logprobs": "message.output_text.logprobs" in (fields.get("include") or ()),
    }


def _as_messages(items: list[Fields]) -> Messages:
    """A run of the assistant's items is one turn."""
    messages = []
    for is_assistants, run in itertools.groupby(items, _is_assistants):
        if is_assistants:
            messages.append(_as_turn(list(run)))
        else:
            messages += [_as_message(item) for item in run]
    return messages


def _is_assistants(item: Fields) -> bool:
    return item.get("role") == "assistant" or item.get("type") in ("reasoning", "function_call")


def _as_turn(items: list[Fields]) -> Fields:
    thoughts = []
    texts = []
    calls = []
    for item in items:
        if item.get("type") == "reasoning":
            thoughts.append(_join_text(item.get("content") or item.get("summary") or ""))
        elif item.get("type") == "function_call":
            calls.append({"id": item["call_id"], "name": item["name"], "arguments": item["arguments"]})
        else:
            texts.append(_join_text(item["content"]))
    return {
        "role": "assistant",
        "content": "\n\n".join(text for text in texts if text),
        "reasoning_content": "".join(thoughts) or None,
        "tool_calls": calls,
    }


def _as_message(item: Fields) -> Fields:
    kind = item.get("type") or "message"
    if kind == "function_call_output":
        return {"role": "tool", "tool_call_id": item["call_id"], "content": _as_content(item["output"])}
    if kind != "message":
        raise Malformed(f"an item of the type {kind!r:.60} is not supported")
    return {"role": item["role"], "content": _as_content(item["content"])}


def _as_content(content: str | list[Fields]) -> str | list[Fields]:
    return as_chat_content(content, "input_image", _join_text)


def _join_text(content: str | list[Fields]) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if "text" not in part:
            raise Malformed(
                f"only text and pictures are supported, and not a part of the type {part.get('type')!r:.60}"
            )
    return "".join(part["text"] for part in content)


def _status(reply: Reply) -> str:
    return "incomplete" if reply.finish_reason == "length" else "completed"


def _usage(reply: Reply) -> Fields:
    return {
        "input_tokens": reply.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": reply.tokens,
        "output_tokens_details": {},
        "total_tokens": reply.prompt_tokens + reply.tokens,
    }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"
