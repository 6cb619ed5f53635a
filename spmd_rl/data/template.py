"""A model's chat template. Every chat is rewritten to suit it, and what it still leaves out is found here."""

import contextlib
import functools
import inspect
import itertools
import json
import re
from dataclasses import replace

import jinja2
from transformers import PreTrainedTokenizerBase

from spmd_rl.data.channel_format import END_OF_CALLS, with_empty_thought
from spmd_rl.data.chat import Chat, Malformed, Message, Messages, Tools, Unusable, Value, tool_call, without_keys
from spmd_rl.data.fitting import arrange_turns, fit_plain, fit_roles, fit_tools, is_plain
from spmd_rl.data.picture_marks import OPENER, PICTURE_MARK, split_at_marks
from spmd_rl.data.template_capabilities import (
    ENDS_IN_EMPTY_THOUGHT,
    EXCHANGE,
    MARK,
    Capabilities,
    probe_capabilities,
    probe_tools,
)
from spmd_rl.data.template_omissions import EARLIER_REASONING, Shape, find_omissions, make_marked_messages, shape_of

KEPT_CLOSER = "zq0CLOSER0qz"  # stands for a `</think>` that the template must not see, since it would cut there
_SHAPES_CACHED = 1024


class Template:
    """Renders chats with the tokenizer's `apply_chat_template`. `thinking` is the default of `enable_thinking`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, thinking: bool | None, sees_pictures: bool = False) -> None:
        self._hf = tokenizer
        self._sees_pictures = sees_pictures
        self._default_switches = {}
        if thinking is not None:
            self._default_switches["enable_thinking"] = thinking
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved_switches = {"messages", *parameters} - {"documents"}
        self._omissions_of_shape = functools.lru_cache(_SHAPES_CACHED)(self._probe_omissions)
        self._prompt_ending = functools.lru_cache(_SHAPES_CACHED)(self._probe_prompt_ending)

    def arrange(self, chat: Chat) -> Chat:
        """Return the chat with the assistant's turns as they will be rendered, or `chat` itself if none changes."""
        if is_plain(chat.messages):
            return chat
        messages = arrange_turns(chat.messages, self._capabilities_for(chat.tools))
        if messages == chat.messages:
            return chat
        return replace(chat, messages=messages)

    def render(self, chat: Chat, open_turn: bool = True) -> str:
        """Return the chat as text. With `open_turn` it ends with the generation prompt."""
        if is_plain(chat.messages):
            return self._render_arranged(chat, open_turn, has_plain_roles=True)
        return self._render_arranged(self.arrange(chat), open_turn)

    def check_complete(self, chat: Chat, text: str, open_turn: bool) -> None:
        """Raise `Unusable` unless `text` shows all of the chat. Only earlier turns' reasoning may be missing."""
        self._refuse_omissions(find_omissions(chat, text), chat, open_turn)

    def find_needed_thinking(self, chat: Chat, text: str) -> bool | None:
        """Return the `enable_thinking` whose prompts a finished chat's `text` goes on from, if its own do not."""
        if self._prompt_ending(_as_key(chat.switches)) in text:
            return None
        for thinking in (True, False):
            if self._prompt_ending(_as_key(chat.switches | {"enable_thinking": thinking})) in text:
                return thinking
        return None

    def render_after_reply(self, following: Chat) -> str:
        """Return the text from the end of the assistant's words, through `following`, to where it speaks again."""
        if not following.tools or self._capabilities_with_tools == self._capabilities_without_tools:
            following = replace(following, tools=None)
        capabilities = self._capabilities_for(following.tools)
        answers = list(itertools.takewhile(lambda message: message["role"] != "assistant", following.messages))
        results = [message for message in answers if message["role"] == "tool"]
        if results and capabilities.has_results_within_turn:
            return self._render_within_turn(following, len(answers))
        if not (results and capabilities.names_results_by_calls):
            return self._render_after(EXCHANGE[1], following, open_turn=True)
        if len(results) == 1 or not capabilities.takes_one_call:
            return self._render_after(_make_call_for(results[0]), following, open_turn=True)

        # The template names a result after the last call, so each is rendered behind a call of its own.
        end_of_call = self._render_after(_make_call_for(results[0]), replace(following, messages=[]), open_turn=False)
        pieces = []
        for result in results[:-1]:
            alone = replace(following, messages=[result])
            pieces.append(self._render_after(_make_call_for(result), alone, open_turn=False))
        others = [message for message in answers if message["role"] != "tool"]
        rest = replace(following, messages=[results[-1], *others, *following.messages[len(answers) :]])
        pieces.append(self._render_after(_make_call_for(results[-1]), rest, open_turn=True))
        return end_of_call + "".join(piece.removeprefix(end_of_call) for piece in pieces)

    def _render_within_turn(self, following: Chat, answer_count: int) -> str:
        """Render the results among the first `answer_count` messages behind a turn that has a call for each."""
        answers = following.messages[:answer_count]
        results = [without_keys(message, "tool_call_id") for message in answers if message["role"] == "tool"]
        others = [message for message in answers if message["role"] != "tool"]
        calling = _make_call_for(results[-1])
        calling["tool_calls"][:0] = [tool_call(result.get("name") or "tool", {}) for result in results[:-1]]
        rest = replace(following, messages=[*results, *others, *following.messages[answer_count:]])
        text = self._render_after(calling, rest, open_turn=True)
        return text[max(text.find(END_OF_CALLS), 0) :]

    def render_ending(self) -> str:
        """Return what the template puts after a last reply."""
        text = self._try_render(EXCHANGE, None) or self._try_render(EXCHANGE, probe_tools())
        if MARK not in text:
            return ""
        return text.rpartition(MARK)[2]

    @functools.cached_property
    def picture_placeholder(self) -> str:
        """What it writes for a part of the type `image`, or "" if it takes no such part."""
        text = self._try_parts([_text_part(MARK), {"type": "image"}, _text_part(MARK)])
        pieces = text.split(MARK)
        if len(pieces) != 3 or "'type'" in text:  # it has printed the list
            return ""
        return pieces[1]

    @functools.cached_property
    def _takes_only_parts(self) -> bool:
        """Whether it leaves out a content that is plain text, as some that were written for pictures do."""
        return MARK not in self._try_parts(MARK) and bool(self.picture_placeholder)

    def _try_parts(self, content: Value) -> str:
        if self._hf.chat_template is not None:
            with contextlib.suppress(jinja2.TemplateError):
                return self._run([{"role": "user", "content": content}], None, open_turn=False, switches={})
        return ""

    @functools.cached_property
    def _capabilities_with_tools(self) -> Capabilities:
        return probe_capabilities(self._try_render, has_tools=True)

    @functools.cached_property
    def _capabilities_without_tools(self) -> Capabilities:
        return probe_capabilities(self._try_render, has_tools=False)

    def _capabilities_for(self, tools: Tools | None) -> Capabilities:
        if tools and self._capabilities_with_tools.shows_tools:  # tools that it does not show never reach it
            return self._capabilities_with_tools
        return self._capabilities_without_tools

    def _render_after(self, reply: Message, following: Chat, open_turn: bool) -> str:
        """Return the text after the `MARK` with which `reply` ends."""
        chat = replace(following, messages=[EXCHANGE[0], reply, *following.messages])
        _, mark, text = self.render(chat, open_turn).partition(MARK)
        if not mark:
            raise Malformed("the chat template leaves out the assistant's earlier turns")
        self._refuse_omissions(find_omissions(Chat(following.messages), text), chat, open_turn)
        return text

    def _refuse_omissions(self, missing: set[str], chat: Chat, open_turn: bool) -> None:
        """Raise `Unusable` for the parts known to be `missing`, and for those that any chat of this shape loses."""
        shape = shape_of(self.arrange(chat).messages)
        missing |= self._omissions_of_shape(shape, bool(chat.tools), _as_key(chat.switches), open_turn)
        missing.discard(EARLIER_REASONING)
        if missing:
            raise Unusable(f"from which the chat template cuts {' and '.join(sorted(missing))}")

    def _probe_omissions(self, shape: Shape, has_tools: bool, switches: str, open_turn: bool) -> set[str]:
        """Return the kinds of parts that the template leaves out of any chat of this shape."""
        messages, kinds = make_marked_messages(shape)
        chat = Chat(messages, probe_tools() if has_tools else None, json.loads(switches))
        try:
            text = self._render_arranged(chat, open_turn)
        except jinja2.TemplateError:  # it asks more of a chat than its shape
            return set()
        return {kind for mark, kind in kinds.items() if mark not in text}

    def _probe_prompt_ending(self, switches: str) -> str:
        """Return what a prompt has after the user's words, or "" if the template refuses so simple a chat."""
        with contextlib.suppress(jinja2.TemplateError):
            prompt = self.render(Chat([{"role": "user", "content": MARK}], switches=json.loads(switches)))
            return prompt.partition(MARK)[2].rstrip()
        return ""

    def _render_arranged(self, chat: Chat, open_turn: bool, has_plain_roles: bool = False) -> str:
        reserved = self._reserved_switches.intersection(chat.switches)
        if reserved:
            raise Malformed(f"`{min(reserved)}` is not supported in `chat_template_kwargs`")
        capabilities = self._capabilities_for(chat.tools)
        messages = chat.messages
        tools = chat.tools
        if tools:
            messages, tools = fit_tools(messages, tools, capabilities)
        if not has_plain_roles:
            messages = fit_roles(messages, capabilities)
        messages = fit_plain(messages, capabilities)
        text = self._apply(messages, tools, open_turn, chat.switches)
        if chat.keeps_empty_thought:
            questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
            if questions:
                prompt = self._apply(messages[: questions[-1] + 1], tools, True, chat.switches)
                text = with_empty_thought(text, prompt)
        return _with_kept_thought(text)

    def _try_render(self, messages: Messages, tools: Tools | None) -> str:
        """Return the template's text, or "" if it refuses these messages."""
        if self._hf.chat_template is not None:
            with contextlib.suppress(jinja2.TemplateError):
                return self._apply(messages, tools, open_turn=False, switches={})
        return ""

    def _apply(self, messages: Messages, tools: Tools | None, open_turn: bool, switches: dict[str, Value]) -> str:
        """Render fitted messages. Where the template shows a picture, the text has that picture's mark."""
        has_marks = self._sees_pictures and any(OPENER in message["content"] for message in messages)
        if not (has_marks or (self._sees_pictures and self._takes_only_parts)):
            return self._run(messages, tools, open_turn, switches)
        if not self.picture_placeholder:
            raise Malformed("the chat template shows no pictures; see --model.chat-template")
        with_parts = []
        marks = []
        for message in messages:
            found = [mark[0] for mark in PICTURE_MARK.finditer(message["content"])]
            marks += found
            with_parts.append(_with_parts(message) if found or self._takes_only_parts else message)
        text = self._run(with_parts, tools, open_turn, switches)
        if text.count(self.picture_placeholder + OPENER) < len(marks):
            text = _with_marks_moved(text, self.picture_placeholder)
        if not all(self.picture_placeholder + mark in text for mark in marks):
            raise Unusable("from which the chat template cuts a picture")
        return text.replace(self.picture_placeholder + OPENER, OPENER)

    def _run(self, messages: Messages, tools: Tools | None, open_turn: bool, switches: dict[str, Value]) -> str:
        switches = self._default_switches | switches
        if "enable_thinking" in switches and "enable_thinking" not in str(self._hf.chat_template):
            switches = {"thinking": switches["enable_thinking"]} | switches  # DeepSeek-V3.1's name for it
        try:
            return self._hf.apply_chat_template(
                messages, tools, tokenize=False, add_generation_prompt=open_turn, **switches
            )
        except TypeError as error:  # as when it adds a list to a text
            raise jinja2.TemplateError(str(error)) from None


def _with_kept_thought(text: str) -> str:
    """Close the thought that was hidden from the template. It replaces an empty one that the template put before it."""
    if KEPT_CLOSER not in text:
        return text
    before, closer, after = text.partition(KEPT_CLOSER)[0].rpartition("</think>")  # the template's last
    empty = ENDS_IN_EMPTY_THOUGHT.search(before + closer)
    if empty and after.lstrip().startswith("<think>"):
        text = text[: empty.start()] + text[empty.end() :].lstrip()
    return text.replace(KEPT_CLOSER, "</think>")


def _as_key(switches: dict[str, Value]) -> str:
    return json.dumps(switches, default=str) if switches else "{}"


def _text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def _with_parts(message: Message) -> Message:
    """Give a message parts as its content. Each picture's is followed by its mark, by which it is found in the text."""
    parts = []
    for piece in split_at_marks(message["content"]):
        if PICTURE_MARK.fullmatch(piece):
            parts.append({"type": "image"})
        parts.append(_text_part(piece))
    return message | {"content": parts}


def _with_marks_moved(text: str, placeholder: str) -> str:
    """Some templates show a tool's pictures after all of its text. Move each such mark to its placeholder."""
    waiting = []

    def move(match: re.Match[str]) -> str:
        found = match.group()
        if not found.startswith(placeholder):
            waiting.append(found)
            return ""
        if found == placeholder and waiting:
            return placeholder + waiting.pop(0)
        return found

    moved = re.sub(f"(?:{re.escape(placeholder)})?{PICTURE_MARK.pattern}|{re.escape(placeholder)}", move, text)
    return text if waiting else moved


def _make_call_for(result: Message) -> Message:
    """Make a turn that could have led to this result, with `MARK` as its last words."""
    call = tool_call(result.get("name") or "tool", {"a": MARK})
    if result.get("tool_call_id"):
        call["id"] = result["tool_call_id"]
    return {"role": "assistant", "content": "", "tool_calls": [call]}
