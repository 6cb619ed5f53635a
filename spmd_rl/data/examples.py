"""Turns rows into sequences to train on: one for SFT, a chosen and a rejected one for DPO."""

import bisect
from dataclasses import dataclass

import numpy as np

from spmd_rl.batch import FIRST_PICTURE_ID, Picture, Sequence
from spmd_rl.config import DataConfig
from spmd_rl.data.chat import Malformed, Messages, Unusable
from spmd_rl.data.dataset import Dataset
from spmd_rl.data.encoding import Encoded
from spmd_rl.data.picture_marks import files_marked_in
from spmd_rl.data.picture_rows import place_pictures, read_pictures, refuse_forged_marks
from spmd_rl.data.portion import check_ids, find_alterations, prepare_content
from spmd_rl.data.readers import Row
from spmd_rl.data.row_chunk import RowChunk
from spmd_rl.data.row_formats import example_of, pair_of
from spmd_rl.data.row_settings import is_bad_example
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.data.trained_turns import RenderedChat, find_trained_tokens, render_for_training

_RAW_FOR_A_CHAT_MODEL = (
    "the pair is raw text, while --reward.model reads a chat's samples in the chat template "
    "(--data.columns question=prompt makes a chat of a `prompt`)"
)
_NEEDS_OTHER_THINKING = (
    "the reply does not go on from the prompt that sampling would use; train and sample with --data.thinking {}"
)


@dataclass(slots=True, eq=False)
class Example:
    index: int  # of its row
    sequences: tuple[Sequence, ...]

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the arrays as bytes, which is far quicker for short ones."""
        arrays = [(each.tokens.tobytes(), each.trained.tobytes(), each.pictures) for each in self.sequences]
        return _unpickle_example, (self.index, arrays)


def _unpickle_example(index: int, arrays: list[tuple[bytes, bytes, tuple[Picture, ...]]]) -> Example:
    sequences = []
    for tokens, trained, pictures in arrays:
        ids = np.frombuffer(tokens, np.int64).copy()
        sequences.append(Sequence(ids, np.frombuffer(trained, bool).copy(), pictures=pictures))
    return Example(index, tuple(sequences))


def load_examples(
    config: DataConfig,
    tokenizer: Tokenizer,
    limit: int,
    pairs: bool = False,
    validation: bool = False,
    is_scored: bool = False,
) -> Dataset[Example]:
    """Read, render and tokenize every row. Those that cannot be trained in full are dropped and counted.

    `is_scored` says that the rows are for a reward model.
    """
    maker = _ExampleMaker(tokenizer, limit, config.system_prompt, pairs, is_scored)
    return Dataset(config, validation, maker.process, tokenizer.sees_pictures)


@dataclass(slots=True)
class _RawText:
    text: str
    reply_start: int  # the character at which training begins


type _Side = _RawText | RenderedChat  # the prompt with one reply


@dataclass(frozen=True)
class _ExampleMaker:
    tokenizer: Tokenizer
    limit: int
    system_prompt: str | None
    pairs: bool
    is_scored: bool

    def process(self, rows: list[Row], chunk: RowChunk) -> None:
        rendered: list[tuple[Row, list[_Side]]] = []
        all_sides: list[_Side] = []
        for row in rows:
            with chunk.handling_errors(row):
                if self.tokenizer.sees_pictures:
                    row = read_pictures(row, chunk)
                sides = self._render(row, chunk)
                self.tokenizer.check_pictures(row.pictures)
                rendered.append((row, sides))
                all_sides += sides

        texts = [side.text for side in all_sides]
        are_chats = [isinstance(side, RenderedChat) for side in all_sides]
        all_encoded = iter(self.tokenizer.encode_with_ends(texts, are_chats))
        for row, sides in rendered:
            encoded = [next(all_encoded) for _ in sides]
            with chunk.handling_errors(row):
                self._keep(row, sides, encoded, chunk)

    @property
    def _too_long(self) -> str:
        return f"with more than {self.limit} tokens (--data.max-tokens, or the model's context)"

    def _render(self, row: Row, chunk: RowChunk) -> list[_Side]:
        if self.pairs:
            content = pair_of(row.shown_fields)
        elif is_bad_example(row.fields):
            raise Unusable("whose `label` is false")
        else:
            content = example_of(row.shown_fields)
        chunk.formats[content.field_names] += 1
        if self.tokenizer.sees_pictures:
            content = place_pictures(row, content, self.tokenizer, chunk)
        content = prepare_content(row, content, self.system_prompt, self.tokenizer)
        sides = [self._render_side(row, content.prompt, reply) for reply in content.replies]
        if any(self.tokenizer.far_exceeds(side.text, self.limit) for side in sides):
            raise Unusable(self._too_long)
        return sides

    def _render_side(self, row: Row, prompt: str | Messages, reply: str | Messages) -> _Side:
        side: _Side
        if isinstance(prompt, str):
            text = f"{prompt}{reply}"
            if not text.endswith(self.tokenizer.end_of_text):
                text += self.tokenizer.end_of_text
            side = _RawText(text, len(prompt))
        else:
            assert isinstance(reply, list)
            side = render_for_training(row, prompt, reply, self.tokenizer, self.is_scored)
        side.text.encode()  # which raises on half of a surrogate pair
        if self.tokenizer.sees_pictures:
            refuse_forged_marks(row, side.text)
        return side

    def _keep(self, row: Row, sides: list[_Side], encoded: list[Encoded], chunk: RowChunk) -> None:
        """Keep the row, or raise `Unusable`."""
        if any(len(tokens.ids) > self.limit for tokens in encoded):
            raise Unusable(self._too_long)
        sequences = tuple(self._make_sequence(row, side, tokens) for side, tokens in zip(sides, encoded, strict=True))
        for tokens in encoded:
            check_ids(row, tokens.ids, self.tokenizer.vocab_size)
        if not all(np.count_nonzero(sequence.trained) for sequence in sequences):
            raise Unusable("with no reply to train on")
        if self.pairs and np.array_equal(sequences[0].tokens, sequences[1].tokens):
            raise Unusable("whose two sides are equal")

        alterations = set()
        for side, tokens in zip(sides, encoded, strict=True):
            chat = side.original if isinstance(side, RenderedChat) else None
            alterations.update(find_alterations(chat, side.text, tokens.ids, self.tokenizer))
            if chat is not None and not self.is_scored:
                thinking = self.tokenizer.find_needed_thinking(chat, side.text)
                if thinking is not None:
                    alterations.add(_NEEDS_OTHER_THINKING.format(thinking))
        if self.is_scored and self.tokenizer.has_chat_template and isinstance(sides[0], _RawText):
            alterations.add(_RAW_FOR_A_CHAT_MODEL)
        for alteration in sorted(alterations):
            chunk.altered[alteration] += 1
        length = sum(len(sequence.tokens) for sequence in sequences)
        pictures = sequences[0].pictures
        pictures += tuple(picture for picture in sequences[-1].pictures if picture not in pictures)
        chunk.keep(row, Example(row.index, sequences), length, pictures)

    def _make_sequence(self, row: Row, side: _Side, encoded: Encoded) -> Sequence:
        """Mark the trained tokens. A token that straddles the start of a reply is trained."""
        if isinstance(side, RenderedChat):
            trained = find_trained_tokens(side, encoded, self.tokenizer)
        else:
            trained = np.zeros(len(encoded.ids), bool)
            trained[bisect.bisect_right(encoded.ends, side.reply_start) :] = True
        trained[:1] = False  # nothing predicts the first token
        ids = np.array(encoded.ids, np.int64)
        pictures = self.tokenizer.prepare_pictures(files_marked_in(side.text, row.pictures))
        if pictures and (ids[trained] >= FIRST_PICTURE_ID).any():
            raise Malformed("a picture lies within a reply, as far as the chat template's text shows")
        return Sequence(ids, trained, pictures=pictures)
