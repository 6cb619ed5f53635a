"""Anthropic's messages API, in which a message is a list of blocks: text, thinking, calls and their results."""

import json
import secrets

from vllm.entrypoints.anthropic import protocol

from spmd_rl.data.chat import Malformed, Messages
from spmd_rl.envs.chat_api import ChatCall, Refusal, Reply
from spmd_rl.envs.drafts import Draft
from spmd_rl.envs.environment import Fields
from spmd_rl.generator.apis.dialect import as_chat_content, named_event

type Threads = dict[str, Fields]  # by the id of a reply: the `system`, the `tools` and the `messages` up to it

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "unsigned"  # clients send a thought back only if it has one


class AnthropicMessages:
    """A `Dialect`. `threads` has the conversations that the episode's client has left to the server to remember."""

    def __init__(self, body: bytes, threads: Threads) -> None:
        # vLLM's type allows fewer stop texts than we do.
        protocol.AnthropicMessagesRequest.model_validate(json.loads(body) | {"stop_sequences": None})
        self._threads = threads
        self._fields = _with_thread(json.loads(body), threads)
        self.call = ChatCall.of(_as_chat_request(self._fields))
        self._id = f"msg_{secrets.token_hex(16)}"
        self._blocks_begun = 0
        self._open_kind: str | None = None  # of the block that is being streamed

    def respond(self, replies: list[Reply]) -> Fields:
        (reply,) = replies
        self._remember(reply)
        return self._message(_blocks(reply), reply.prompt_tokens, reply.tokens) | _ending(reply)

    def begin_stream(self, prompt_tokens: int) -> list[str]:
        return [named_event({"type": "message_start", "message": self._message([], prompt_tokens, 0)})]

    def add_text(self, choice: int, news: Draft) -> list[str]:
        events = []
        if news.reasoning:
            if self._open_kind != "thinking":
                events += self._open({"type": "thinking", "thinking": "", "signature": ""})
            events.append(self._delta(type="thinking_delta", thinking=news.reasoning))
        if news.content:
            if self._open_kind != "text":
                events += self._open({"type": "text", "text": ""})
            events.append(self._delta(type="text_delta", text=news.content))
        return events

    def end_stream(self, replies: list[Reply]) -> list[str]:
        (reply,) = replies
        self._remember(reply)
        calls = _tool_uses(reply)
        events = []
        if not calls and self._open_kind != "text":
            events += self._open({"type": "text", "text": ""})
        for call in calls:
            events += self._open(call | {"input": {}})
            events.append(self._delta(type="input_json_delta", partial_json=json.dumps(call["input"])))
        events += self._close()
        usage = {"input_tokens": reply.prompt_tokens, "output_tokens": reply.tokens}
        events.append(named_event({"type": "message_delta", "delta": _ending(reply), "usage": usage}))
        return [*events, named_event({"type": "message_stop"})]

    def _remember(self, reply: Reply) -> None:
        fields = self._fields
        if fields.get("thread"):
            messages = [*fields["messages"], {"role": "assistant", "content": _blocks(reply)}]
            self._threads[self._id] = {
                "system": fields.get("system"),
                "tools": fields.get("tools"),
                "messages": messages,
            }

    def _open(self, block: Fields) -> list[str]:
        events = self._close()
        self._open_kind = block["type"]
        self._blocks_begun += 1
        return [*events, self._block_event("start", content_block=block)]

    def _close(self) -> list[str]:
        events = []
        if self._open_kind == "thinking":
            events.append(self._delta(type="signature_delta", signature=_SIGNATURE))
        if self._open_kind is not None:
            events.append(self._block_event("stop"))
        self._open_kind = None
        return events

    def _delta(self, **delta: str) -> str:
        return self._block_event("delta", delta=delta)

    def _block_event(self, stage: str, **fields: object) -> str:
        return named_event({"type": f"content_block_{stage}", "index": self._blocks_begun - 1, **fields})

    def _message(self, blocks: list[Fields], prompt_tokens: int, tokens: int) -> Fields:
        usage = {"input_tokens": prompt_tokens, "output_tokens": tokens}
        message = protocol.AnthropicMessagesResponse(id=self._id, model=self.call.model, content=blocks, usage=usage)
        return message.model_dump(mode="json", exclude_none=True) | {"stop_reason": None, "stop_sequence": None}


def anthropic_error(refusal: Refusal) -> Fields:
    """A refusal in Anthropic's form, which has no `code` of its own."""
    error = {"type": protocol.translate_error_type(refusal.status), "message": str(refusal), "code": refusal.code}
    return {"type": "error", "error": error}


def _with_thread(fields: Fields, threads: Threads) -> Fields:
    """A request that continues a thread has only the new messages. Returns it with the whole conversation."""
    thread = fields.get("thread")
    if not thread or thread["type"] == "create":
        return fields
    earlier = threads.get(thread.get("previous_message_id"))
    if earlier is None:
        raise Malformed(f"this episode has no `thread` {thread!r:.120}")
    return earlier | fields | {"messages": earlier["messages"] + fields["messages"]}


def _as_chat_request(fields: Fields) -> Fields:
    """The same request as chat completions have it."""
    output_config = fields.get("output_config") or {}
    for name in ("mcp_servers", "container", "compaction"):
        if fields.get(name):
            raise Malformed(f"`{name}` is not supported")
    messages = []
    if fields.get("system"):
        messages.append({"role": "system", "content": _join_text(fields["system"])})
    for message in fields["messages"]:
        messages += _as_messages(message)
    if messages and messages[-1]["role"] == "assistant":
        raise Malformed("the last message is the assistant's, but a reply cannot be begun for the model")
    switches = fields.get("chat_template_kwargs") or {}
    if fields.get("thinking"):
        switches = {"enable_thinking": fields["thinking"]["type"] in ("enabled", "adaptive")} | switches
    tool_choice = fields.get("tool_choice") or {}
    return {
        "model": fields["model"],
        "messages": messages,
        "tools": [_as_function(tool) for tool in fields.get("tools") or ()],
        "tool_choice": _as_tool_choice(tool_choice),
        "response_format": output_config.get("format") or fields.get("output_format"),
        "parallel_tool_calls": not tool_choice.get("disable_parallel_tool_use"),
        "max_tokens": fields["max_tokens"],
        "stop": fields.get("stop_sequences"),
        "stream": fields.get("stream"),
        "reasoning_effort": output_config.get("effort"),
        "chat_template_kwargs": switches,
    }


def _as_tool_choice(choice: Fields) -> Fields | str | None:
    if choice.get("type") == "tool":
        return {"type": "function", "name": choice.get("name")}
    if choice.get("type") == "any":
        return "required"
    return choice.get("type")


def _as_function(tool: Fields) -> Fields:
    return {"name": tool["name"], "description": tool.get("description") or "", "parameters": tool["input_schema"]}


def _as_messages(message: Fields) -> Messages:
    """A message for each tool's result among the blocks, and then one for all others."""
    if isinstance(message["content"], str):
        return [{"role": message["role"], "content": message["content"]}]
    results = []
    thoughts = []
    calls = []
    others = []
    for block in message["content"]:
        if block["type"] == "tool_result":
            content = _as_content(block.get("content") or "")
            results.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": content})
        elif block["type"] == "tool_use":
            calls.append({"id": block["id"], "name": block["name"], "arguments": block["input"]})
        elif block["type"] in ("thinking", "redacted_thinking"):
            thoughts.append(block.get("thinking") or "")
        else:
            others.append(block)
    if results and not (others or calls):
        return results
    turn = {"role": message["role"], "content": _as_content(others)}
    return [*results, turn | {"reasoning_content": "".join(thoughts) or None, "tool_calls": calls}]


def _as_content(content: str | list[Fields]) -> str | list[Fields]:
    return as_chat_content(content, "image", _join_text)


def _join_text(content: str | list[Fields]) -> str:
    if isinstance(content, str):
        return content
    for block in content:
        if block.get("type") != "text":
            raise Malformed(
                f"only text and pictures are supported, and not a block of the type {block.get('type')!r:.60}"
            )
    return "".join(block["text"] for block in content)


def _blocks(reply: Reply) -> list[Fields]:
    draft = Draft.of(reply.message)
    calls = _tool_uses(reply)
    blocks = []
    if draft.reasoning:
        blocks.append({"type": "thinking", "thinking": draft.reasoning, "signature": _SIGNATURE})
    if draft.content or not calls:
        blocks.append({"type": "text", "text": draft.content})
    return blocks + calls


def _tool_uses(reply: Reply) -> list[Fields]:
    blocks = []
    for call in reply.message.get("tool_calls", ()):
        function = call["function"]
        blocks.append({"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]})
    return blocks


def _ending(reply: Reply) -> Fields:
    if reply.finish_reason == "stop" and reply.stop_text is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_text}
    return {"stop_reason": _STOP_REASONS[reply.finish_reason], "stop_sequence": None}
