"""What passes between an agent's address and the rank, apart from HTTP."""

from collections.abc import Callable
from dataclasses import dataclass

from spmd_rl.data.chat import Malformed, Message, Messages, Tools, as_tools
from spmd_rl.data.picture_marks import read_messages
from spmd_rl.envs.constraints import Constraint, read_constraint
from spmd_rl.envs.drafts import Draft
from spmd_rl.envs.environment import Fields

BODY_BYTES = 16 * 2**20
_MOST_STOPS = 16
_STOP_CHARACTERS = 256
_MOST_CHOICES = 128
_UNSUPPORTED = {
    "structured_outputs": "pass a schema as `response_format`",
    "guided_json": "pass the schema as `response_format`",
    "guided_choice": "pass a schema with an `enum` as `response_format`",
    "guided_regex": "pass a schema with a `pattern` as `response_format`",
    "guided_grammar": "pass a schema as `response_format`",
    "top_logprobs": "only the sampled token's logprob is kept",
    "functions": "pass them as `tools`",
    "chat_template": "the run's own template applies",
    "continue_final_message": "a reply cannot be begun for the model",
}


class Refusal(Exception):
    """A call is not answered. The agent gets this as an error in its API's form."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def episode_has_ended() -> Refusal:
    """The refusal of a call that was still under way when its episode ended."""
    return Refusal(401, "invalid_api_key", "the episode has ended")


@dataclass(frozen=True)
class Reply:
    """One of the model's answers to a `ChatCall`."""

    message: Message  # with its reasoning apart, and an id on each tool call
    finish_reason: str
    prompt_tokens: int
    tokens: int
    stop_text: str | None  # the call's that has ended it
    logprobs: list[Fields]  # of each sampled token in OpenAI's form, if the call wants them


@dataclass(frozen=True, eq=False)
class ChatCall:
    """An agent's request for a chat completion."""

    messages: Messages
    tools: Tools | None
    may_call: bool  # whether the reply is searched for tool calls
    may_call_several: bool
    constraint: Constraint | None
    switches: Fields  # for the chat template
    stop: tuple[str, ...]
    max_tokens: int | None
    model: str | None
    choices: int  # how many replies it wants
    wants_logprobs: bool
    streams: bool

    @classmethod
    def of(cls, body: Fields) -> "ChatCall":
        """Read a request of chat completions. Raises `Malformed` for what we would have to ignore."""
        for name, reason in _UNSUPPORTED.items():
            if body.get(name):
                raise Malformed(f"`{name}` {body[name]!r:.80} is not supported: {reason}")
        stop = _read_stop_texts(body)
        max_tokens = _read_max_tokens(body)
        messages = [message | {"content": message.get("content") or ""} for message in body["messages"]]
        tools = as_tools(body.get("tools"))
        return cls(
            messages=read_messages(messages, "messages", folder=None),
            tools=tools,
            may_call=body.get("tool_choice") != "none",
            may_call_several=body.get("parallel_tool_calls") is not False,
            constraint=read_constraint(body, tools),
            switches=_read_switches(body),
            stop=stop,
            max_tokens=max_tokens,
            model=body.get("model") or None,
            choices=_read_choices(body),
            wants_logprobs=bool(body.get("logprobs")),
            streams=bool(body.get("stream")),
        )


@dataclass(frozen=True)
class Accepted:
    """A call is within all limits, and is being sampled."""

    prompt_tokens: int


@dataclass(frozen=True)
class Progress:
    """All that is settled so far of one of a streamed call's replies."""

    choice: int
    draft: Draft


type News = Accepted | Progress | list[Reply] | Refusal  # of a call. It ends with its replies or a refusal


@dataclass(eq=False)
class Caller:
    """A client that waits for the answer to a call. Each retry is a further one."""

    call: ChatCall
    fingerprint: bytes  # of the request
    says_retry: bool  # as OpenAI's and Anthropic's clients do in a header
    send: Callable[[News], object]  # from any thread
    has_hung_up: bool = False


def _read_choices(body: Fields) -> int:
    if body.get("n") is None:
        return 1
    if not 1 <= int(body["n"]) <= _MOST_CHOICES:
        raise Malformed(f"`n` must be from 1 to {_MOST_CHOICES}")
    return int(body["n"])


def _read_stop_texts(body: Fields) -> tuple[str, ...]:
    texts = body.get("stop") or []
    if isinstance(texts, str):
        texts = [texts]
    if not all(isinstance(text, str) for text in texts):
        raise Malformed("`stop` must be a text or a list of texts")
    stop = tuple(text for text in texts if text)
    if len(stop) > _MOST_STOPS or any(len(text) > _STOP_CHARACTERS for text in stop):
        raise Malformed(f"`stop` may have up to {_MOST_STOPS} texts of {_STOP_CHARACTERS} characters")
    return stop


def _read_max_tokens(body: Fields) -> int | None:
    limit = body.get("max_completion_tokens")
    if limit is None:
        limit = body.get("max_tokens")
    if limit is None:
        return None
    if int(limit) < 1:
        raise Malformed("`max_tokens` must be at least 1")
    return int(limit)


def _read_switches(body: Fields) -> Fields:
    """As in vLLM's server, `reasoning_effort` goes to the template, and also turns its thinking on or off."""
    switches = body.get("chat_template_kwargs") or {}
    effort = body.get("reasoning_effort")
    if effort is None:
        return switches
    return {"enable_thinking": effort != "none"} | switches | {"reasoning_effort": effort}
