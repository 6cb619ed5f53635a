"""What the generator and the trainer are given: token sequences, and the distribution they are drawn from."""

import itertools
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Ints = NDArray[np.int64]
type Floats = NDArray[np.float32]
type Column = NDArray[Any]  # of any dtype, with a value for each token or for each sequence
type Columns = Mapping[str, Column]
type Routes = NDArray[np.uint8 | np.int16]  # [tokens, layers, chosen experts]
type Metrics = dict[str, float]
type Mask = bytes  # the ids that a grammar has allowed for one token, as `compress_mask` gives them
type Masks = tuple[Mask | None, ...]  # one for each token, with None for a free one; or empty if all are free

FIRST_PICTURE_ID = 2**62  # every id from here on stands for a token of a picture
_PICTURE_STARTS = 2**62 - 2**32  # which leaves room for a picture's tokens within int64


@dataclass(frozen=True)
class Sampling:
    """Turns logits into a distribution: divide by the temperature, keep the top k, then the top p of those."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0


class PictureSource(Protocol):
    """Where a picture's pixels come from when they are needed."""

    @property
    def key(self) -> str:
        """A hash of its file."""

    @property
    def size(self) -> tuple[int, int]:
        """Its width and height."""

    def read(self) -> bytes:
        """Return its file."""


@dataclass(frozen=True)
class Picture:
    """A picture as one model's processor prepares it. It holds no pixels, and its digest alone decides equality."""

    digest: str  # SHA-256, in hex, of its content and of how it is prepared
    tokens: int = field(compare=False)  # how many embeddings the vision tower gives for it
    source: PictureSource = field(compare=False, repr=False)
    grid: tuple[int, int] | None = field(default=None, compare=False)  # its tokens' rows and columns, for positions
    max_pixels: int | None = field(default=None, compare=False)  # the limit under which it is prepared

    @property
    def first_id(self) -> int:
        return FIRST_PICTURE_ID + int(self.digest, 16) % _PICTURE_STARTS

    @property
    def ids(self) -> Ints:
        """[tokens] Consecutive ids beyond any vocabulary. So whatever compares ids also tells pictures apart."""
        return self.first_id + np.arange(self.tokens, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Sequence:
    """Token ids, and which of them are trained. The first never is: nothing predicts it."""

    tokens: Ints
    trained: NDArray[np.bool_]
    restarts: tuple[int, ...] = ()  # where a further context begins, which sees nothing before it
    masks: Masks = ()  # of the trained tokens. A model's distribution is over the ids that a token's mask allows
    pictures: tuple[Picture, ...] = ()  # those whose ids are among the tokens

    def __post_init__(self) -> None:
        if self.tokens.ndim != 1 or self.tokens.shape != self.trained.shape:
            raise ValueError(f"tokens {self.tokens.shape} and trained {self.trained.shape} must be equally long")
        if len(self.trained) and self.trained[[0, *self.restarts]].any():
            raise ValueError("the first token of a sequence cannot be trained")
        if self.masks and len(self.masks) != self.trained.sum():
            raise ValueError("a sequence with masks must have one for each trained token")

    @classmethod
    def of(cls, prompt: ArrayLike, completion: ArrayLike, pictures: tuple[Picture, ...] = ()) -> Self:
        """A prompt and a completion, of which exactly the completion is trained."""
        prompt_ids = np.asarray(prompt, np.int64)
        tokens = np.concatenate([prompt_ids, np.asarray(completion, np.int64)])
        return cls(tokens, np.arange(len(tokens)) >= len(prompt_ids), pictures=pictures)

    @classmethod
    def of_contexts(cls, parts: list["Sequence"]) -> Self:
        """Join several sequences into one sample, in which none of them attends to another."""
        restarts = tuple(itertools.accumulate(len(part.tokens) for part in parts[:-1]))
        tokens = concatenate_ids(part.tokens for part in parts)
        trained = np.concatenate([part.trained for part in parts])
        masks = concatenate_masks([(part.masks, int(part.trained.sum())) for part in parts])
        pictures = tuple(picture for part in parts for picture in part.pictures)
        return cls(tokens, trained, restarts, masks, pictures)

    @property
    def contexts(self) -> list[tuple[int, int]]:
        """The start and the end of each context, as indices of `tokens`."""
        return list(itertools.pairwise((0, *self.restarts, len(self.tokens))))


@dataclass(frozen=True, eq=False)
class Batch:
    """Sequences for the trainer, the same on every rank.

    What else is known of the tokens or sequences lies in named columns, which are selected, cut and joined with them.
    A per-token column is one flat array over the trained tokens, in order.
    """

    sequences: tuple[Sequence, ...]
    sampling: Sampling = Sampling()
    together: int = 1  # each run of this many sequences stays in one micro-batch, in order
    per_token: Columns = field(default_factory=dict)  # named arrays with a value for each trained token
    per_sequence: Columns = field(default_factory=dict)  # named arrays with a value for each sequence

    def __len__(self) -> int:
        return len(self.sequences)

    @cached_property
    def offsets(self) -> Ints:
        """Sequence `i` owns the flat indices from `offsets[i]` up to `offsets[i + 1]`."""
        return np.cumsum([0, *(int(sequence.trained.sum()) for sequence in self.sequences)], dtype=np.int64)

    @property
    def lengths(self) -> Ints:
        """Each sequence's number of trained tokens."""
        return np.diff(self.offsets)

    @property
    def token_count(self) -> int:
        """The number of trained tokens."""
        return int(self.offsets[-1])

    @property
    def left_out(self) -> NDArray[np.bool_]:
        """[sequences] Whether the column `left_out` marks a sequence. The trainer shows those to no loss."""
        return np.asarray(self.per_sequence.get("left_out", np.zeros(len(self))), bool)

    def token_indices(self, sequences: Iterable[int]) -> Ints:
        """The flat indices of the trained tokens of these sequences."""
        return concatenate_ids(np.arange(self.offsets[i], self.offsets[i + 1]) for i in sequences)

    def with_per_token(self, **columns: ArrayLike) -> "Batch":
        """A copy with these columns, each of which has a value for every trained token."""
        return replace(self, per_token={**self.per_token, **_check_lengths(columns, self.token_count)})

    def with_per_sequence(self, **columns: ArrayLike) -> "Batch":
        """A copy with these columns, each of which has a value for every sequence."""
        return replace(self, per_sequence={**self.per_sequence, **_check_lengths(columns, len(self))})

    def select(self, sequences: Iterable[int]) -> "Batch":
        """A batch of the sequences with these indices, in this order."""
        chosen = list(sequences)
        tokens = self.token_indices(chosen if self.per_token else ())
        return replace(
            self,
            sequences=tuple(self.sequences[i] for i in chosen),
            per_token={name: column[tokens] for name, column in self.per_token.items()},
            per_sequence={name: column[chosen] for name, column in self.per_sequence.items()},
        )

    def split(self, parts: int) -> list["Batch"]:
        """Cut the batch into runs of consecutive sequences, as equal in number as can be."""
        return [self.select(run) for run in np.array_split(np.arange(len(self)), parts)]

    def __add__(self, other: "Batch") -> "Batch":
        """Return one batch with the sequences and the columns of both."""
        return replace(
            self,
            sequences=self.sequences + other.sequences,
            per_token=_concatenate_columns(self.per_token, other.per_token),
            per_sequence=_concatenate_columns(self.per_sequence, other.per_sequence),
        )


def _check_lengths(columns: Mapping[str, ArrayLike], length: int) -> Columns:
    """Return the columns as arrays. Raises `ValueError` for one of another length."""
    for name, column in columns.items():
        if np.shape(column)[:1] != (length,):
            raise ValueError(f"the column {name} must have {length} values")
    return {name: np.asarray(column) for name, column in columns.items()}


def _concatenate_columns(first: Columns, second: Columns) -> Columns:
    return {name: np.concatenate([first[name], second[name]]) for name in {**first, **second}}


def concatenate_ids(parts: Iterable[Ints]) -> Ints:
    """`np.concatenate` that also takes no parts."""
    return np.concatenate([np.empty(0, np.int64), *parts])


def concatenate_masks(parts: list[tuple[Masks, int]]) -> Masks:
    """Join the masks of runs of tokens. Each run comes with its number of tokens."""
    if not any(masks for masks, _ in parts):
        return ()
    return tuple(itertools.chain.from_iterable(masks or (None,) * count for masks, count in parts))


def compress_mask(bits: bytes) -> Mask:
    """`bits` has a set bit for each allowed id, and the lowest bit is the first id's."""
    return zlib.compress(bits, level=1)


def expand_mask(mask: Mask, ids: int) -> NDArray[np.bool_]:
    """[ids] Whether the mask allows each. It allows none beyond the vocabulary that it was made for."""
    bits = np.frombuffer(zlib.decompress(mask), np.uint8)
    return np.unpackbits(bits, count=ids, bitorder="little").view(bool)


@dataclass(frozen=True, eq=False)
class Request:
    """One completion to sample. Its seed alone decides its randomness, on whichever rank it runs."""

    prompt: Ints
    max_new_tokens: int
    seed: int
    wants_routes: bool = False  # whether to record the experts that each token goes to
    sampled: int = 0  # how many of the prompt's last tokens are the completion's own beginning
    stop: tuple[str, ...] = ()  # texts that end it, besides the run's
    grammar: str | None = None  # that the whole completion must match, from `envs/grammars.py`
    pictures: tuple[Picture, ...] = ()  # those whose ids are in the prompt


@dataclass(frozen=True, eq=False)
class Completion:
    """The engine's answer to a `Request`. For one that was recalled, it has the tokens so far."""

    tokens: Ints  # as sampled, with the token that ended the turn
    logprobs: Floats  # under the distribution that they were drawn from
    truncated: bool = False  # it reached `max_new_tokens` and did not end its turn
    routes: Routes | None = None  # of the prompt's tokens and of these, but for the last
    step: int = 0  # the step of the run in which it was sampled
    masks: Masks = ()  # under which the tokens were drawn, if the request had a grammar
