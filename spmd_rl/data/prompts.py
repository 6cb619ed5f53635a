"""Turns rows into tokenized prompts."""

import hashlib
import itertools
import json
import re
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from spmd_rl.batch import Ints
from spmd_rl.config import DataConfig
from spmd_rl.data.readers import Row, read_rows
from spmd_rl.errors import UsageError
from spmd_rl.tokenizer import Messages, Tokenizer

_QUESTION_FIELDS = ("question", "problem")
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True, eq=False, slots=True)
class Prompt:
    row: Row
    content: str | Messages  # what reward functions are shown
    text: str  # what the model is shown
    ids: Ints


@dataclass(frozen=True, eq=False)
class PromptSet:
    source: str
    prompts: list[Prompt]
    too_long: int  # rows that were dropped
    limit: int
    fingerprint: str  # of the rows, wherever they lie and however they are rendered

    @property
    def longest(self) -> int:
        return max(len(prompt.ids) for prompt in self.prompts)

    def describe(self) -> str:
        dropped = f"; dropped {self.too_long} with more than {self.limit} prompt tokens" if self.too_long else ""
        return f"{self.source}: {len(self.prompts)} rows, prompts of up to {self.longest} tokens{dropped}"


def load_prompts(
    source: str, config: DataConfig, tokenizer: Tokenizer, limit: int, vocab_size: int, validation: bool = False
) -> PromptSet:
    """Read, render and tokenize every row. Prompts of more than `limit` tokens are dropped and counted."""
    prompts, total, digest = [], 0, hashlib.sha256()
    for rows in itertools.batched(read_rows(source, validation), _ROWS_AT_ONCE):
        total += len(rows)
        digest.update(json.dumps([row.fields for row in rows], default=_stable_text).encode())
        contents = [_content(row, config, tokenizer) for row in rows]
        texts = [_text(row, content, tokenizer) for row, content in zip(rows, contents, strict=True)]
        encoded = tokenizer.encode(texts, [isinstance(content, list) for content in contents])
        for row, content, text, ids in zip(rows, contents, texts, encoded, strict=True):
            if not ids:
                raise UsageError(f"{row.place}: the prompt has no tokens")
            if max(ids) >= vocab_size:
                raise UsageError(
                    f"{row.place}: token {max(ids)} is outside the model's vocabulary of {vocab_size}; "
                    "is --model.tokenizer the right one?"
                )
            if len(ids) <= limit:
                prompts.append(Prompt(row, content, text, np.array(ids, np.int64)))
    if not total:
        raise UsageError(f"{source} has no rows")
    if not prompts:
        raise UsageError(
            f"all {total} prompts of {source} are longer than {limit} tokens "
            "(--data.max-prompt-tokens, or the model's context less --rollout.max-new-tokens)"
        )
    return PromptSet(source, prompts, total - len(prompts), limit, digest.hexdigest())


def _stable_text(value: Any) -> str:
    """For what JSON lacks. An object's default text has its address, which differs from run to run."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


def _content(row: Row, config: DataConfig, tokenizer: Tokenizer) -> str | Messages:
    """A `prompt` string is raw text, as in TRL. A question is the user's turn of a chat."""
    name = next((name for name in ("prompt", *_QUESTION_FIELDS) if row.fields.get(name) is not None), None)
    if name is None:
        fields = ", ".join(map(str, row.fields)) or "none"
        raise UsageError(f"{row.place}: found no `prompt`, `question` or `problem`; the fields are: {fields}")
    value = row.fields[name]
    if isinstance(value, str) and value.strip():
        if config.system_prompt is None and (name == "prompt" or not tokenizer.has_chat_template):
            return value
        value = [{"role": "user", "content": value}]
    if not (isinstance(value, list) and value and all(map(_is_message, value))):
        raise UsageError(f"{row.place}: `{name}` must be text or a list of {{role, content}}, not {value!r:.80}")
    if not tokenizer.has_chat_template:
        raise UsageError(
            f"{row.place}: a chat or --data.system-prompt needs a chat template, which the tokenizer lacks; "
            "use plain text, or another --model.tokenizer"
        )
    if value[-1]["role"] == "assistant":
        raise UsageError(f"{row.place}: the prompt ends with the assistant's turn, so there is nothing to answer")
    if config.system_prompt is not None and value[0]["role"] != "system":
        value = [{"role": "system", "content": config.system_prompt}, *value]
    # Parquet gives each message the keys of all, and templates ask whether a key is there.
    return [{key: item for key, item in message.items() if item is not None or key == "content"} for message in value]


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    return isinstance(message.get("content"), str) or bool(message.get("tool_calls"))


def _text(row: Row, content: str | Messages, tokenizer: Tokenizer) -> str:
    try:
        text = content if isinstance(content, str) else tokenizer.render(content)
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(f"{row.place}: the prompt holds half of a surrogate pair, which is not text") from None
    except (jinja2.TemplateError, TypeError) as error:
        raise UsageError(f"{row.place}: the chat template refuses this prompt: {error}") from None
    return text
