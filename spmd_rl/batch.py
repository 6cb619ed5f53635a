"""What the generator and the trainer are given: token sequences, and the distribution they are drawn from."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Ints = NDArray[np.int64]
type Metrics = dict[str, float]


@dataclass(frozen=True)
class Sampling:
    """Turns logits into a distribution: divide by the temperature, keep the top k, then the top p of those."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0


@dataclass(frozen=True, eq=False)
class Sequence:
    """Token ids, and which of them the model is scored on. The first never is: nothing predicts it."""

    tokens: Ints
    trained: NDArray[np.bool_]

    def __post_init__(self) -> None:
        if self.tokens.ndim != 1 or self.tokens.shape != self.trained.shape:
            raise ValueError(f"tokens {self.tokens.shape} and trained {self.trained.shape} must be equally long")
        if self.trained[:1].any():
            raise ValueError("the first token of a sequence cannot be trained")

    @classmethod
    def of(cls, prompt: ArrayLike, completion: ArrayLike) -> Self:
        """A prompt and a completion, of which exactly the completion is trained."""
        prompt, completion = np.asarray(prompt, np.int64), np.asarray(completion, np.int64)
        tokens = np.concatenate([prompt, completion])
        return cls(tokens, np.arange(len(tokens)) >= len(prompt))


@dataclass(frozen=True, eq=False)
class Batch:
    """The same on every rank. A per-token value is one flat array over its trained tokens, in order."""

    sequences: tuple[Sequence, ...]
    sampling: Sampling = Sampling()
    together: int = 1  # each run of this many sequences stays in one micro-batch, in order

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

    def token_indices(self, sequences: Iterable[int]) -> Ints:
        """The flat indices of the trained tokens of these sequences."""
        return joined(np.arange(self.offsets[i], self.offsets[i + 1]) for i in sequences)

    def select(self, sequences: Iterable[int]) -> "Batch":
        return Batch(tuple(self.sequences[i] for i in sequences), self.sampling, self.together)


def joined(parts: Iterable[Ints]) -> Ints:
    """`np.concatenate` that also takes no parts."""
    return np.concatenate([np.empty(0, np.int64), *parts])


@dataclass(frozen=True, eq=False)
class Request:
    """One completion to sample. Its seed alone decides its randomness, on whichever rank it runs."""

    prompt: Ints
    max_new_tokens: int
    seed: int


@dataclass(frozen=True, eq=False)
class Completion:
    tokens: Ints  # as sampled, with the token that ended the turn
    logprobs: NDArray[np.float32]  # under the distribution that they were drawn from
    truncated: bool  # it reached `max_new_tokens` and did not end its turn
