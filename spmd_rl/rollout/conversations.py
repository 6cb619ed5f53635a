"""Turns an agent's calls into the contexts of its sample.

A call that extends an earlier reply goes on from the ids that were sampled. Any other begins a further context. A
reply is trained only in the context in which it was sampled.
"""

import hashlib
import itertools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from spmd_rl.batch import FIRST_PICTURE_ID, Completion, Ints, Request, concatenate_ids
from spmd_rl.data.chat import Chat, Malformed, Message, Messages, thought_and_reply
from spmd_rl.data.picture_marks import files_in, readable
from spmd_rl.data.readers import Row
from spmd_rl.data.row_settings import switches_of
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.data.tool_rounds import order_results
from spmd_rl.data.toolcalls import parse_reply
from spmd_rl.envs.agent_process import AT_A_LIMIT, OTHER_MODELS
from spmd_rl.envs.chat_api import ChatCall, Refusal, Reply
from spmd_rl.envs.drafts import Draft, read_draft
from spmd_rl.envs.environment import Fields
from spmd_rl.envs.thoughts import find_stop, opens_thought, with_reasoning_apart
from spmd_rl.rollout.sample import Context, Finish, Interruption, Sample

if TYPE_CHECKING:
    from spmd_rl.envs.grammars import Grammars


@dataclass(frozen=True)
class Budget:
    """The limits of an agent's episode."""

    calls: int
    context: int  # tokens in one context
    tokens: int  # in all its contexts


@dataclass(frozen=True, eq=False)
class Exchange:
    """One choice of a call that has been accepted."""

    call: ChatCall
    chat: Chat
    request: Request
    parent: "_Answered | None"  # the reply that it extends
    has_all_room: bool  # the run's limits bound its reply, and not a lower `max_tokens` of the call
    starts_in_thought: bool


@dataclass(frozen=True, eq=False)
class _Answered:
    """A call with its reply, which later calls may extend."""

    chat: Chat  # which ends with the reply
    ids: Ints  # the prompt's and the reply's
    context: Context
    opening_messages: int  # how many the call has had with which this conversation began
    opening_tokens: int  # and how many tokens

    @property
    def ends_its_context(self) -> bool:
        return len(self.ids) == self.context.length


class Conversations:
    """Renders the calls of one episode's agent, and adds their replies to its sample."""

    def __init__(self, sample: Sample, row: Row, tokenizer: Tokenizer, budget: Budget) -> None:
        self._sample = sample
        self._row = row
        self._tokenizer = tokenizer
        self._budget = budget
        self._calls = 0  # that were accepted
        self._request_numbers = itertools.count()
        self._unanswered: list[Exchange] = []
        self._answered: list[_Answered] = []
        self._was_refused = False  # whether the last call ran into a limit
        self._model: str | None = None  # the name that the agent has for the policy
        self.finish = Finish("stop")  # the sample's, if the agent returns now
        self.last_limit: str | None = None  # the `finish_reason` for the latest limit at which a call was refused
        self.second_model: Refusal | None = None  # that of a call under another name

    def begin(self, call: ChatCall) -> list[Exchange]:
        """Accept a call, and make a request for each of its choices. They keep their room until they are answered.

        Raises `Refusal` at a limit, and `Malformed` or a template's errors.
        """
        sample = self._sample
        self._check_model(call.model)
        if self._calls == self._budget.calls:
            raise self._note_limit("max_turns", "max_turns", f"it has had its {self._calls} calls (--env.max-turns)")
        switches = switches_of(self._row.fields) | switches_of({"chat_template_kwargs": call.switches})
        chat = Chat(_with_tool_names(call.messages), call.tools, switches)
        parent = self._find_parent(chat)
        ids = self._encode(chat, parent)
        room = self._find_room(ids, parent, call.choices)
        max_tokens = room if call.max_tokens is None else min(room, call.max_tokens)
        starts_in_thought = opens_thought(ids, self._tokenizer)
        grammar = self._write_grammar(call, ids)
        pictures = self._tokenizer.prepare_pictures(files_in(chat.messages))
        exchanges = []
        for _ in range(call.choices):
            seed = sample.turn_seed(next(self._request_numbers))
            request = Request(
                ids, max_tokens, seed, sample.wants_routes, stop=call.stop, grammar=grammar, pictures=pictures
            )
            exchanges.append(Exchange(call, chat, request, parent, max_tokens == room, starts_in_thought))
        self._calls += 1
        self._was_refused = False
        self._unanswered += exchanges
        return exchanges

    def draft(self, exchange: Exchange, tokens: list[int]) -> Draft:
        """What a stream may show of a reply that has these tokens so far."""
        call = exchange.call
        may_call = call.may_call and bool(call.tools)
        text = self._escape_tags(self._tokenizer.decode_turn(tokens), exchange)
        return read_draft(text, call.stop, exchange.starts_in_thought, may_call)

    def answer(self, exchange: Exchange, completion: Completion) -> Reply:
        """Add a call's completion to the sample, and return the reply for the agent."""
        self._unanswered.remove(exchange)
        call = exchange.call
        text = self._tokenizer.decode_turn(completion.tokens.tolist())
        escaped = self._escape_tags(text, exchange)
        end = find_stop(escaped, call.stop, exchange.starts_in_thought)
        message = self._read_message(escaped[:end], exchange, completion.truncated)
        answered = self._add_to_sample(exchange, completion, message)
        self._add_to_dialogue(exchange, answered, text)

        reason = "length" if completion.truncated else "stop"
        if not self._was_refused:
            is_at_limit = completion.truncated and exchange.has_all_room
            self.finish = Finish(reason, Interruption.LIMIT if is_at_limit else None)
        if "tool_calls" in message and not completion.truncated:
            reason = "tool_calls"
        stop_text = None
        if end is not None:
            stop_text = next(stop for stop in call.stop if escaped.startswith(stop, end))
        logprobs = self._list_logprobs(completion) if call.wants_logprobs else []
        return Reply(message, reason, len(exchange.request.prompt), len(completion.tokens), stop_text, logprobs)

    @property
    def _grammars(self) -> "Grammars":
        from spmd_rl.envs.grammars import grammars_for  # noqa: PLC0415 - it imports xgrammar

        return grammars_for(self._tokenizer)

    def _write_grammar(self, call: ChatCall, prompt: Ints) -> str | None:
        if call.constraint is None:
            return None
        try:
            return self._grammars.write(call.constraint, prompt)
        except ValueError as error:  # which xgrammar also raises, for a tokenizer that it cannot read
            raise Refusal(400, "invalid_request", f"{error!s:.1000}") from None

    def _escape_tags(self, text: str, exchange: Exchange) -> str:
        if exchange.call.constraint is None:
            return text
        return self._grammars.escape_tags(text, exchange.starts_in_thought)

    def _list_logprobs(self, completion: Completion) -> list[Fields]:
        entries = []
        for token, logprob in zip(completion.tokens.tolist(), completion.logprobs.tolist(), strict=True):
            text = self._tokenizer.decode([token], special=True)
            entries.append({"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []})
        return entries

    def _check_model(self, name: str | None) -> None:
        """Any one name means the policy. A second shows that some call was meant for another model."""
        if self._model is None:
            self._model = name
        if name is None or name == self._model:
            return
        self.second_model = Refusal(
            400,
            "second_model",
            f"it has called both {self._model!r:.80} and {name!r:.80}, but this address serves only the policy, which "
            f"would be trained on both. Call the policy by one name. {OTHER_MODELS}",
        )
        raise self.second_model

    def _note_limit(self, reason: str, code: str, explanation: str) -> Refusal:
        """Note that a call has run into a limit, and return its refusal."""
        self.finish = Finish(reason, Interruption.LIMIT)
        self.last_limit = reason
        self._was_refused = True
        return Refusal(400, code, f"{AT_A_LIMIT}: {explanation}")

    def _find_parent(self, chat: Chat) -> _Answered | None:
        """Of the replies that a chat extends, the longest; then by reasoning; one that ends its context; the latest."""

        def rank(reply: _Answered) -> tuple[int, int, bool]:
            return len(reply.chat.messages), _count_same_thoughts(chat, reply.chat), reply.ends_its_context

        extended = [answered for answered in reversed(self._answered) if _extends(chat, answered.chat)]
        return max(extended, key=rank, default=None)

    def _encode(self, chat: Chat, parent: _Answered | None) -> Ints:
        """The ids of a call's prompt. What is far too long is not tokenized to its end."""
        if parent is None:
            ids = self._encode_opening(chat)
        else:
            ids = concatenate_ids([parent.ids, self._encode_observation(chat, parent)])
        largest = ids.max(initial=0, where=ids < FIRST_PICTURE_ID)
        if largest >= self._tokenizer.vocab_size:
            raise Malformed(f"token {largest} is outside the model's vocabulary")
        return ids

    def _encode_opening(self, chat: Chat) -> Ints:
        tokenizer = self._tokenizer
        shown = []
        for message in chat.messages:
            shown += tokenizer.as_text([message], keeps_markup=message["role"] == "assistant")
        text = tokenizer.render_prompt(replace(chat, messages=shown))
        text.encode()  # raises a `ValueError` for half a surrogate pair, which JSON can hold
        cut = tokenizer.far_exceeds(text, self._budget.context)
        if cut:
            text = text[:cut]
        (ids,) = tokenizer.encode([text], [True])
        return np.array(ids, np.int64)

    def _encode_observation(self, chat: Chat, parent: _Answered) -> Ints:
        """The ids of the messages that follow the parent's reply."""
        known = len(parent.chat.messages)
        calls = chat.messages[known - 1].get("tool_calls", [])  # with the client's own ids
        news = replace(chat, messages=order_results(calls, chat.messages[known:]))
        is_closed = parent.ids[-1] in self._tokenizer.stop_ids
        ids = self._tokenizer.between_turns(news, self._budget.context, is_closed)
        if ids is None:  # they do not fit, and nor do these
            return np.zeros(self._budget.context, np.int64)
        return np.array(ids, np.int64)

    def _find_room(self, ids: Ints, parent: _Answered | None, choices: int) -> int:
        """How many tokens may follow this prompt in each choice, within all limits. Raises `Refusal` if none may."""
        budget = self._budget
        new_tokens = self._sample.max_new_tokens
        since_opening = len(ids) - parent.opening_tokens if parent else 0
        spent = choices * len(ids) + self._count_other_tokens(parent)
        rooms = {
            f"the context of {budget.context} tokens (--data.max-prompt-tokens)": budget.context - len(ids),
            f"{new_tokens} tokens after its first prompt (--rollout.max-new-tokens)": new_tokens - since_opening,
            f"the episode's {budget.tokens} tokens (--env.max-tokens)": (budget.tokens - spent) // choices,
        }
        tightest = min(rooms, key=lambda limit: rooms[limit])
        if rooms[tightest] < 1:
            reason = "length" if self._calls else "prompt_length"
            explanation = f"the conversation has no room within {tightest}"
            raise self._note_limit(reason, "context_length_exceeded", explanation)
        return rooms[tightest]

    def _count_other_tokens(self, parent: _Answered | None) -> int:
        """The episode's tokens besides those that a call after `parent` takes over."""
        count = sum(context.length for context in self._sample.contexts if context.pieces)
        for exchange in self._unanswered:  # which may use all their room
            count += len(exchange.request.prompt) + exchange.request.max_new_tokens
        has_sibling = any(exchange.parent is parent for exchange in self._unanswered)
        if parent is not None and parent.ends_its_context and not has_sibling:
            count -= len(parent.ids)
        return count

    def _read_message(self, text: str, exchange: Exchange, is_truncated: bool) -> Message:
        """The message for a turn's text. A broken tool call stays text, as a server would leave it."""
        call = exchange.call
        tools = call.tools if call.may_call and not is_truncated else None
        if call.constraint is not None and not self._grammars.may_hold_calls(text):
            tools = None
        try:
            message = parse_reply(text, tools)
        except Malformed:
            message = {"role": "assistant", "content": text}
            self._sample.dialogue.tool_calls += 1
            self._sample.dialogue.tool_errors += 1
        if "tool_calls" in message and not call.may_call_several:  # as in vLLM's server, the others are dropped
            message["tool_calls"] = message["tool_calls"][:1]
        for index, tool_call in enumerate(message.get("tool_calls", ())):
            tool_call.setdefault("id", hashlib.sha256(f"{exchange.request.seed} {index}".encode()).hexdigest()[:9])
        return with_reasoning_apart(message, exchange.starts_in_thought)

    def _add_to_sample(self, exchange: Exchange, completion: Completion, message: Message) -> _Answered:
        """Append the turn to its parent's context if that has not gone on, and else begin a context with it."""
        sample = self._sample
        parent = exchange.parent
        prompt = exchange.request.prompt
        if parent is not None and parent.ends_its_context:
            context = parent.context
            context.add_observation(prompt[len(parent.ids) :])
        else:
            context = sample.begin_context(prompt)
        context.pictures = exchange.request.pictures
        context.add_completion(completion)
        sample.last_context = sample.contexts.index(context)

        chat = replace(exchange.chat, messages=[*exchange.chat.messages, message])
        ids = concatenate_ids([prompt, completion.tokens])
        if parent is None:
            answered = _Answered(chat, ids, context, len(exchange.chat.messages), len(prompt))
        else:
            answered = replace(parent, chat=chat, ids=ids, context=context)
        self._answered.append(answered)
        return answered

    def _add_to_dialogue(self, exchange: Exchange, answered: _Answered, text: str) -> None:
        """Reward functions see the conversation of the latest reply, and the transcript has all."""
        dialogue = self._sample.dialogue
        messages = answered.chat.messages
        dialogue.opening = replace(answered.chat, messages=messages[: answered.opening_messages])
        dialogue.messages = messages[answered.opening_messages :]
        dialogue.tool_calls += len(messages[-1].get("tool_calls", ()))
        news = exchange.chat.messages
        if exchange.parent is not None:
            news = news[len(exchange.parent.chat.messages) :]
            dialogue.count_tool_errors(news)
        number = self._sample.last_context + 1
        for message in news:
            dialogue.transcript.append(_transcript_entry(number, message["role"], message["content"], sampled=False))
        dialogue.transcript.append(_transcript_entry(number, "assistant", text, sampled=True))


def _transcript_entry(conversation: int, role: str, content: str, sampled: bool) -> Message:
    return {"conversation": conversation, "role": role, "content": readable(content), "sampled": sampled}


def _extends(chat: Chat, earlier: Chat) -> bool:
    """Whether a chat has the earlier one's messages, and then further ones for the model to answer."""
    if len(chat.messages) <= len(earlier.messages) or chat.messages[-1]["role"] == "assistant":
        return False
    if chat.tools != earlier.tools or chat.switches != earlier.switches:
        return False
    return all(_gist(new) == _gist(old) for new, old in zip(chat.messages, earlier.messages, strict=False))


def _count_same_thoughts(chat: Chat, earlier: Chat) -> int:
    """Choices may differ in nothing but their reasoning. If the client sends that back, it tells which was taken."""
    count = 0
    for new, old in zip(chat.messages, earlier.messages, strict=False):
        thought = thought_and_reply(new)[0].strip()
        if thought and thought == thought_and_reply(old)[0].strip():
            count += 1
    return count


def _gist(message: Message) -> object:
    """What must agree of a message. Clients drop reasoning, strip text, and have their own ids and their own JSON."""
    text = message["content"]
    if message["role"] == "assistant":
        _, text = thought_and_reply(message)
    return message["role"], text.strip(), [call["function"] for call in message.get("tool_calls", ())]


def _with_tool_names(messages: Messages) -> Messages:
    """Give each result the name of its call's tool, under which some templates show it."""
    names = {}
    for message in messages:
        for call in message.get("tool_calls", ()):
            names[call.get("id")] = call["function"]["name"]
    named = []
    for message in messages:
        call_id = message.get("tool_call_id", "")
        if call_id in names:
            message = {"name": names[call_id]} | message
        named.append(message)
    return named
