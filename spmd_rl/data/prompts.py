"""Turns rows into tokenized prompts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from spmd_rl.batch import Ints
from spmd_rl.config import DataConfig
from spmd_rl.data import row_layouts
from spmd_rl.data.chat import Malformed, Messages, Tools
from spmd_rl.data.dataset import Dataset, blaming, chat_of, check_ids
from spmd_rl.data.readers import Row
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.errors import UsageError


@dataclass(frozen=True, eq=False, slots=True)
class Prompt:
    """All but `row` is empty if an environment writes each episode's first messages."""

    row: Row
    content: str | Messages  # what reward functions are shown
    text: str  # what the model is shown
    ids: Ints


@dataclass(frozen=True)
class Opening:
    """How an environment's episodes begin."""

    tools: Tools | None = None
    is_own: bool = False  # with its own messages, and not the row's prompt


def load_prompts(
    config: DataConfig,
    tokenizer: Tokenizer,
    limit: int,
    validation: bool = False,
    opening: Opening | None = None,
    check: Callable[[Row], None] = lambda _: None,
) -> Dataset[Prompt]:
    """Read, `check`, render and tokenize every row. Prompts of more than `limit` tokens are dropped and counted."""
    prompts, tools = Dataset[Prompt](config, validation), opening.tools if opening else None

    def layout(fields: row_layouts.Fields) -> row_layouts.Content:
        content = row_layouts.prompt_of(fields)
        is_text = opening is not None and isinstance(content.prompt, str)  # further turns need a chat
        return replace(content, prompt=[{"role": "user", "content": content.prompt}]) if is_text else content

    def rendered(row: Row) -> tuple[Row, str | Messages, str]:
        with blaming(row):
            content = prompts.content(row, layout, tokenizer)
            if isinstance(prompt := content.prompt, list) and prompt[-1]["role"] == "assistant":
                raise Malformed("the prompt ends with the assistant's turn, so there is nothing to answer")
            text = prompt if isinstance(prompt, str) else tokenizer.render(chat_of(row, prompt, tools))
            text.encode()
        if content.answer is not None and "answer" not in row.fields:
            row, prompts.columns["answer"] = replace(row, fields=row.fields | {"answer": content.answer}), "answer"
        return row, prompt, text

    for rows in prompts.read():
        if opening is not None and opening.is_own:
            for row in rows:
                check(row)
                prompts.keep(Prompt(row, [], "", np.zeros(0, np.int64)), limit)
            continue
        found = [rendered(row) for row in rows]
        encoded = tokenizer.encode([text for *_, text in found], [isinstance(each, list) for _, each, _ in found])
        for (row, content, text), ids in zip(found, encoded, strict=True):
            if not ids:
                raise UsageError(f"{row.place}: the prompt has no tokens")
            check_ids(row, ids, tokenizer.vocab_size)
            check(row)
            if len(ids) <= limit:
                prompts.keep(Prompt(row, content, text, np.array(ids, np.int64)), len(ids))
            else:
                flags = "--data.max-prompt-tokens, or the model's context less --rollout.max-new-tokens"
                prompts.dropped[f"with more than {limit} prompt tokens ({flags})"] += 1
    return prompts
