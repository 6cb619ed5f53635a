"""Writes a `Constraint` as a grammar for a whole turn, and compiles that for a vocabulary.

A grammar is the JSON text of one of xgrammar's structural tags. Only a run that has a constraint imports this module.
"""

import functools
import json
import re

import xgrammar

from spmd_rl.batch import Ints
from spmd_rl.data.call_syntax import CALL_ID, Style, find_call_syntax
from spmd_rl.data.chat import Malformed
from spmd_rl.data.schemas import Schema
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.envs.constraints import Constraint
from spmd_rl.envs.environment import Fields
from spmd_rl.envs.thoughts import opens_thought

type _Format = Fields  # a part of a structural tag

_MOST_SPACES = 16  # in a row between the parts of JSON, or a weak model may spend its whole turn on them
_CACHE_BYTES = 2**28
_MENDED_GRAMMARS = 256
_TOKENS_FOR_A_CLOSER = 16
_SPACES: _Format = {"type": "regex", "pattern": r"[ \n]{0,2}"}
_SOURCE_PLACE = re.compile(r"\[[\d:]+\] \S+:\d+: ")  # with which xgrammar's messages begin

_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"?')
_THOUGHT_TAG = re.compile(r"</?think>")
_ANY_TAG = re.compile(r"</?(think|tool_call|TOOLCALL)>|<\|python_tag\|>|\[TOOL_CALLS\]")
# xgrammar's rules for a string with a length, and what takes their places
_COUNTED_CHARACTER = re.compile(r"^(\w+ ::= )" + re.escape(r"(([^\"\\\r\n]))"), re.MULTILINE)
_PRINTABLE_CHARACTER = r"(([^\"\\\0-\x1f]))"
_STRING_WITHOUT_MAXIMUM = re.compile(r'^(\w+ ::= \(\("\\"" \w+_characters)\{(\d+), -1\} "\\""\)\)$', re.MULTILINE)
_MINIMUM_THEN_ANY_STRING = r"\1{\2, \2} basic_string_sub))"


class Grammars:
    """The grammars of one model. `grammars_for` gives it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.stop_ids:
            raise Malformed("a forced call or a schema needs a token that ends a turn, and the model has none")
        self.stop_ids = tokenizer.stop_ids
        self._tokenizer = tokenizer
        self._calls = find_call_syntax(tokenizer)
        self._has_channels = tokenizer.has_token("<|channel|>")
        self._thought_marks = tokenizer.thought_marks
        vocabulary = xgrammar.TokenizerInfo.from_huggingface(
            tokenizer.pretrained, vocab_size=tokenizer.vocab_size, stop_token_ids=tokenizer.stop_ids
        )
        self._compiler = xgrammar.GrammarCompiler(vocabulary, cache_limit_bytes=_CACHE_BYTES)

    def write(self, constraint: Constraint, prompt: Ints) -> str:
        """The grammar of the turn that follows this prompt. Raises `Malformed` if the engine could not follow it."""
        replies = []
        if constraint.tools:
            replies.append(self._tool_calls(constraint))
        if constraint.answer is not None:
            header = "<|channel|>final<|message|>" if self._has_channels else ""
            replies.append(_sequence(*_text(header), _json(constraint.answer, "json")))
        reply = {"type": "or", "elements": replies}
        self._check(reply)
        turn = _sequence(*self._reasoning(prompt), reply)
        self._check(turn)
        return _as_grammar(turn)

    def may_hold_calls(self, turn: str) -> bool:
        """Tell calls from an answer that only looks like one, in a turn that has followed a grammar."""
        return self._has_channels or self._begins_with_call(turn.rpartition("</think>")[2])

    def escape_tags(self, turn: str, starts_in_thought: bool) -> str:
        """Respell the tags within the JSON strings of a turn that follows a grammar, so that none is read as a tag."""
        if self._has_channels:
            return turn
        thought = ""
        reply = turn
        if starts_in_thought or turn.lstrip().startswith("<think>"):
            thought, closer, reply = turn.partition("</think>")
            thought += closer
        if not self._begins_with_call(reply):
            return thought + _THOUGHT_TAG.sub(_escape_first, reply)
        if self._calls.style != "json":
            return turn
        return thought + _JSON_STRING.sub(lambda string: _ANY_TAG.sub(_escape_first, string.group()), reply)

    def new_matcher(self, grammar: str) -> xgrammar.GrammarMatcher:
        """A matcher at the start of a turn. Each grammar is compiled once."""
        return xgrammar.GrammarMatcher(self._compiler.compile_structural_tag(grammar))

    def _begins_with_call(self, reply: str) -> bool:
        return reply.lstrip().startswith(self._calls.opening.partition(CALL_ID)[0])

    def _check(self, part: _Format) -> None:
        try:
            matcher = self.new_matcher(_as_grammar(part))
        except Exception as error:  # xgrammar raises several types, with no common base
            raise _refusal(error) from None
        first_tokens = xgrammar.allocate_token_bitmask(1, self._tokenizer.vocab_size)
        matcher.fill_next_token_bitmask(first_tokens)
        if not first_tokens.any():
            raise Malformed("the schema cannot be enforced: none of the model's tokens begins a reply that matches it")

    def _reasoning(self, prompt: Ints) -> list[_Format]:
        """What may come before the reply. A thought is free text, which cannot end the turn."""
        if self._has_channels:
            thought = _thought("<|channel|>analysis<|message|>", "<|end|>")
            return [_optional(_sequence(thought, *_text("<|start|>assistant")))]
        opener, closer = self._thought_marks or ("<think>", "</think>")
        if opens_thought(prompt, self._tokenizer):
            return [_thought("", closer), _SPACES]
        ending = self._tokenizer.decode(prompt[-_TOKENS_FOR_A_CLOSER:].tolist(), special=True)
        if self._thought_marks and not ending.rstrip().endswith(closer):
            return [_optional(_sequence(_SPACES, _thought(opener, closer))), _SPACES]
        return []

    def _tool_calls(self, constraint: Constraint) -> _Format:
        syntax = self._calls
        choices = []
        for name, parameters in constraint.tools.items():
            choices.append(_sequence(*_text(name), *_text_with_ids(syntax.middle), _json(parameters, syntax.style)))
        call = {"type": "or", "elements": choices}
        parts = [*_text_with_ids(syntax.opening), call]
        if constraint.may_call_several and syntax.between is not None:
            parts.append({"type": "star", "content": _sequence(*_text_with_ids(syntax.between), call)})
        return _sequence(*parts, *_text_with_ids(syntax.closing))


@functools.cache
def grammars_for(tokenizer: Tokenizer) -> Grammars:
    """The address and the engine share it, so the engine finds a grammar compiled that the address has checked."""
    return Grammars(tokenizer)


def _as_grammar(part: _Format) -> str:
    return json.dumps({"type": "structural_tag", "format": part})


def _sequence(*parts: _Format) -> _Format:
    if len(parts) == 1:
        return parts[0]
    return {"type": "sequence", "elements": list(parts)}


def _optional(part: _Format) -> _Format:
    return {"type": "optional", "content": part}


def _thought(opener: str, closer: str) -> _Format:
    return {"type": "tag", "begin": opener, "content": {"type": "any_text"}, "end": closer}


def _json(schema: Schema, style: Style) -> _Format:
    part = {"type": "json_schema", "json_schema": schema, "style": style, "max_whitespace_cnt": _MOST_SPACES}
    grammar = _as_grammar(part)
    if '"minLength"' in grammar or '"maxLength"' in grammar:
        return {"type": "grammar", "grammar": _with_valid_strings(grammar)}
    return part


@functools.lru_cache(_MENDED_GRAMMARS)
def _with_valid_strings(grammar: str) -> str:
    """The grammar as EBNF, mended: xgrammar lets a string with a length hold raw control characters, and no escapes.

    Escapes stay out of the characters that are counted, where they would make each mask a thousand times as slow.
    """
    try:
        rules = str(xgrammar.Grammar.from_structural_tag(grammar))
    except Exception as error:
        raise _refusal(error) from None
    rules = _COUNTED_CHARACTER.sub(lambda rule: rule.group(1) + _PRINTABLE_CHARACTER, rules)
    return _STRING_WITHOUT_MAXIMUM.sub(_MINIMUM_THEN_ANY_STRING, rules)


def _refusal(error: Exception) -> Malformed:
    return Malformed(f"the schema cannot be enforced: {_SOURCE_PLACE.sub('', str(error)).strip()}")


def _escape_first(tag: re.Match[str]) -> str:
    """The same text in JSON, with an escape for its first character."""
    text = tag.group()
    return f"\\u{ord(text[0]):04x}{text[1:]}"


def _text(text: str) -> list[_Format]:
    if not text:
        return []
    return [{"type": "const_string", "value": text}]


def _text_with_ids(text: str) -> list[_Format]:
    first, *others = text.split(CALL_ID)
    parts = _text(first)
    for piece in others:
        parts += [{"type": "regex", "pattern": "[A-Za-z0-9]{9}"}, *_text(piece)]
    return parts
