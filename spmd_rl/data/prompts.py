"""Turns rows into tokenized prompts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from spmd_rl.batch import Ints, Picture
from spmd_rl.config import DataConfig
from spmd_rl.data.chat import Chat, Messages, Tools, Unusable
from spmd_rl.data.dataset import Dataset
from spmd_rl.data.encoding import BREAK
from spmd_rl.data.picture_marks import files_marked_in
from spmd_rl.data.picture_rows import place_pictures, read_pictures, refuse_forged_marks
from spmd_rl.data.portion import chat_of, check_ids, find_alterations, prepare_content
from spmd_rl.data.readers import Row, RowTuple
from spmd_rl.data.row_chunk import RowChunk
from spmd_rl.data.row_formats import prompt_of
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.errors import UsageError

_LIMITS = "--data.max-prompt-tokens, or the model's context less --rollout.max-new-tokens"


@dataclass(slots=True, eq=False)
class Prompt:
    """A row, ready to be sampled. All but `row` is empty if an environment writes each episode's first messages."""

    row: Row
    content: str | Messages  # what reward functions are shown
    text: str  # what the model is shown
    ids: Ints
    pictures: tuple[Picture, ...] = ()  # whose marks are in `content` and `text`

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle plain values, which is several times as quick as an object or a short array."""
        return _unpickle_prompt, (self.row.as_tuple(), self.content, self.text, self.ids.tobytes(), self.pictures)


def _unpickle_prompt(
    row: RowTuple, content: str | Messages, text: str, ids: bytes, pictures: tuple[Picture, ...]
) -> Prompt:
    return Prompt(Row(*row), content, text, np.frombuffer(ids, np.int64).copy(), pictures)


@dataclass(frozen=True)
class Opening:
    """How an environment's episodes begin."""

    tools: Tools | None = None
    is_own: bool = False  # the environment writes the first messages, so the row's prompt is not used


def load_prompts(
    config: DataConfig,
    tokenizer: Tokenizer,
    limit: int,
    validation: bool = False,
    opening: Opening | None = None,
    check: Callable[[Row, str], None] = lambda row, shown: None,
) -> Dataset[Prompt]:
    """Read, `check`, render and tokenize every row. Prompts of more than `limit` tokens are dropped and counted.

    `check` also gets the text that the model is shown, which is empty if an environment may tell it more.
    """
    maker = _PromptMaker(tokenizer, limit, config.system_prompt, opening, check)
    return Dataset(config, validation, maker.process, tokenizer.sees_pictures)


@dataclass(slots=True)
class _Rendered:
    row: Row
    chat: Chat | None  # None for raw text
    text: str


@dataclass(frozen=True)
class _PromptMaker:
    tokenizer: Tokenizer
    limit: int
    system_prompt: str | None
    opening: Opening | None
    check: Callable[[Row, str], None]

    def process(self, rows: list[Row], chunk: RowChunk) -> None:
        if self.opening is not None and self.opening.is_own:
            for row in rows:
                with chunk.handling_errors(row):
                    if self.tokenizer.sees_pictures:
                        row = read_pictures(row, chunk, is_shown=False)
                    self.check(row, "")
                    chunk.keep(row, Prompt(row, [], "", np.zeros(0, np.int64)), self.limit)
            return

        prompts = []
        for row in rows:
            with chunk.handling_errors(row):
                prompt = self._render(row, chunk)
                prompt.text.encode()  # which raises on half of a surrogate pair
                if self.tokenizer.sees_pictures:
                    refuse_forged_marks(prompt.row, prompt.text)
                if self.tokenizer.far_exceeds(prompt.text, self.limit):
                    raise Unusable(self._too_long)
                self.tokenizer.check_pictures(prompt.row.pictures)
                prompts.append(prompt)
        texts = [prompt.text for prompt in prompts]
        are_chats = [prompt.chat is not None for prompt in prompts]
        for prompt, ids in zip(prompts, self.tokenizer.encode(texts, are_chats), strict=True):
            with chunk.handling_errors(prompt.row):
                self._keep(prompt, ids, chunk)

    @property
    def _too_long(self) -> str:
        return f"with more than {self.limit} prompt tokens ({_LIMITS})"

    def _render(self, row: Row, chunk: RowChunk) -> _Rendered:
        if self.tokenizer.sees_pictures:
            row = read_pictures(row, chunk)
            content = place_pictures(row, prompt_of(row.shown_fields), self.tokenizer, chunk)
        else:
            content = prompt_of(row.shown_fields)
        if self.opening is not None and isinstance(content.prompt, str):  # later turns need a chat
            content = replace(content, prompt=[{"role": "user", "content": content.prompt}])
        chunk.formats[content.field_names] += 1
        content = prepare_content(row, content, self.system_prompt, self.tokenizer)
        if content.answer is not None and "answer" not in row.fields:
            row = replace(row, fields=row.fields | {"answer": content.answer})
            chunk.columns["answer"] = "answer"
        if isinstance(content.prompt, str):
            return _Rendered(row, None, content.prompt)
        chat = chat_of(row, content.prompt, self.opening.tools if self.opening else None)
        return _Rendered(row, chat, self.tokenizer.render_prompt(chat))

    def _keep(self, prompt: _Rendered, ids: list[int], chunk: RowChunk) -> None:
        """Keep the row, or raise `Unusable`."""
        row = prompt.row
        if not ids:
            raise UsageError(f"{row.place}: the prompt has no tokens")
        check_ids(row, ids, self.tokenizer.vocab_size)
        self.check(row, prompt.text if self.opening is None else "")
        if len(ids) > self.limit:
            raise Unusable(self._too_long)
        for alteration in find_alterations(prompt.chat, prompt.text, ids, self.tokenizer):
            chunk.altered[alteration] += 1
        content = prompt.chat.messages if prompt.chat else prompt.text
        pictures = self.tokenizer.prepare_pictures(files_marked_in(prompt.text, row.pictures))
        kept = Prompt(row, content, prompt.text.replace(BREAK, ""), np.array(ids, np.int64), pictures)
        chunk.keep(row, kept, len(ids), pictures)
