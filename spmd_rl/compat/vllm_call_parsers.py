"""Runs vLLM's parsers of tool calls on a text alone. They are made for its server, with a tokenizer and a request."""

from pkgutil import resolve_name
from typing import NamedTuple

from spmd_rl.compat import in_order


class ParsedCall(NamedTuple):
    id: str
    name: str
    arguments: str


class _Markers:
    """All that a parser asks of the tokenizer, if it is given no token ids."""

    def __init__(self, markers: tuple[str, ...]) -> None:
        self._vocabulary = {marker: number for number, marker in enumerate(markers)}

    def get_vocab(self) -> dict[str, int]:
        return self._vocabulary


def parse_calls(parser_class: str, markers: tuple[str, ...], text: str) -> list[ParsedCall]:
    """`parser_class` is MODULE:CLASS within vllm.tool_parsers, and `markers` are the tokens of its syntax."""
    in_order.before_vllm()
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    parser = resolve_name(f"vllm.tool_parsers.{parser_class}")(_Markers(markers))
    request = ChatCompletionRequest.model_construct(messages=[], tool_choice="auto")
    found = parser.extract_tool_calls(text, request).tool_calls
    return [ParsedCall(call.id, call.function.name, call.function.arguments) for call in found]
