"""Cuts a batch into packed micro-batches, in which sequences with the same prompt share one copy of it."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spmd_rl.batch import Batch, Ints, Sequence, joined
from spmd_rl.config import TrainConfig
from spmd_rl.trainer.packing import pack, pack_for_ranks


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """One row of tokens with no padding. It consists of segments: shared prefixes, and sequences' own tails."""

    tokens: Ints  # [tokens]
    positions: Ints  # [tokens] each token's position in its sequence
    query_bounds: Ints  # [segments + 1] where the segments start
    prefixes: Ints  # [segments] the one that each sees before itself, or -1; those that see one follow it directly
    predictors: Ints  # [trained] the token whose output predicts each trained token
    targets: Ints  # [trained] the trained tokens' ids
    token_index: Ints  # [trained] their flat indices in the batch
    sequences: Ints  # [sequences] the batch's sequences that are here
    owner: Ints  # [trained] each trained token's index into `sequences`
    routes: NDArray[np.int16] | None = None  # [tokens, layers, chosen experts] the generator's, or -1 where unknown

    def padded(self, multiple: int) -> "MicroBatch":
        """For ranks that split the row evenly: with untrained segments that round up its length.

        Each repeats the first token, so that a calibration sees no activation that the batch lacks.
        """
        if not (count := -(end := len(self.tokens)) % multiple):
            return self
        return replace(
            self,
            tokens=np.pad(self.tokens, (0, count), constant_values=self.tokens[0]),
            positions=np.pad(self.positions, (0, count)),
            query_bounds=joined([self.query_bounds, end + 1 + np.arange(count)]),
            prefixes=np.pad(self.prefixes, (0, count), constant_values=-1),
            routes=None if self.routes is None else _spread([(np.arange(end), self.routes)], end + count),
        )


@dataclass(frozen=True)
class _Bundle:
    """Sequences that share their first `prefix` tokens and stay in one micro-batch."""

    prefix: int
    members: list[int]
    size: int


def micro_batches(
    batch: Batch,
    sequences: Iterable[int],
    config: TrainConfig,
    budget: int,
    rank: int = 0,
    ranks: int = 1,
    multiple: int = 1,
) -> list[MicroBatch]:
    """This data-parallel rank's part of the given sequences. All ranks get equally many micro-batches.

    That number is a multiple of `multiple`, for a pipeline that takes them in rounds.
    """
    bundles = _bundles(batch, sequences, config.share_prompts, budget, ranks * multiple)
    bins = pack_for_ranks([bundle.size for bundle in bundles], budget, ranks, multiple)[rank]
    bins.sort(key=lambda contents: -sum(bundles[i].size for i in contents))  # so that later ones fit in freed blocks
    return [_laid_out(batch, [bundles[i] for i in contents]) if contents else filler() for contents in bins]


def filler() -> MicroBatch:
    """For a rank that must take part in a pass but has no sequence: two tokens, neither of them trained."""
    bounds, none = np.array([0, 2]), joined([])
    return MicroBatch(np.zeros(2, np.int64), np.arange(2), bounds, np.array([-1]), none, none, none, none, none)


def _bundles(batch: Batch, sequences: Iterable[int], share: bool, budget: int, ranks: int) -> list[_Bundle]:
    groups: dict[tuple[int, bytes | int], dict[tuple[int, ...], int]] = {}  # by prefix, the size of each unit's tails
    scored = (index for index in sequences if batch.offsets[index + 1] > batch.offsets[index])
    for number, run in itertools.groupby(scored, lambda index: index // batch.together):
        unit = tuple(run)
        members = [batch.sequences[index] for index in unit]
        prefix = _common_prefix(members) if share else 0
        key = members[0].tokens[:prefix].tobytes() if prefix else number
        # The last trained token predicts nothing, so the model never sees it.
        size = sum(int(np.flatnonzero(member.trained)[-1]) - prefix for member in members)
        groups.setdefault((prefix, key), {})[unit] = size

    total = sum(prefix + sum(tails.values()) for (prefix, _), tails in groups.items())
    bundles = []
    for (prefix, _), tails in groups.items():
        # A group is cut where it exceeds the budget, or would leave other ranks idle.
        room = min(budget - prefix, -(-(total - prefix) // ranks))
        units, sizes = list(tails), list(tails.values())
        for contents in pack(sizes, max(room, 0)):
            indices = [index for i in contents for index in units[i]]
            size = prefix + sum(sizes[i] for i in contents)
            bundles.append(_Bundle(prefix if len(indices) > 1 else 0, indices, size))
    return bundles


def _common_prefix(members: list[Sequence]) -> int:
    """The token before the first trained one predicts it, so it stays in the tail."""
    length = min(int(member.trained.argmax()) for member in members) - 1
    for other in members[1:]:
        differing = np.flatnonzero(other.tokens[:length] != members[0].tokens[:length])
        length = int(differing[0]) if len(differing) else length
    return length


def _laid_out(batch: Batch, bundles: list[_Bundle]) -> MicroBatch:
    tokens, positions, prefixes, predictors, targets = [], [], [], [], []
    bounds, given, routes = [0], batch.per_sequence.get("routes"), []

    def add_segment(index: int, start: int, end: int, prefix: int, origin: int = 0) -> Ints:
        rows = np.arange(bounds[-1], bounds[-1] + end - start)
        tokens.append(batch.sequences[index].tokens[start:end])
        if given is not None and given[index] is not None:
            routes.append((rows, given[index][start:end]))
        positions.append(np.arange(start, end) - origin)
        prefixes.append(prefix)
        bounds.append(bounds[-1] + len(rows))
        return rows

    def add_context(index: int, origin: int, end: int, shared: int, prefix: int) -> Ints:
        """The rows that predict its trained tokens."""
        trained = np.flatnonzero(batch.sequences[index].trained[origin:end])
        return add_segment(index, origin + shared, origin + trained[-1], prefix, origin)[trained - 1 - shared]

    for bundle in bundles:
        prefix, members = len(prefixes) if bundle.prefix else -1, [(at, batch.sequences[at]) for at in bundle.members]
        if bundle.prefix:
            add_segment(min(bundle.members), 0, bundle.prefix, -1)
        firsts = [add_context(index, *sequence.contexts[0], bundle.prefix, prefix) for index, sequence in members]
        for first, (index, sequence) in zip(firsts, members, strict=True):
            predictors.append(joined([first, *(add_context(index, *each, 0, -1) for each in sequence.contexts[1:])]))
            targets.append(sequence.tokens[sequence.trained])

    sequences = np.array([index for bundle in bundles for index in bundle.members])
    return MicroBatch(
        tokens=joined(tokens),
        positions=joined(positions),
        query_bounds=np.array(bounds),
        prefixes=np.array(prefixes),
        predictors=joined(predictors),
        targets=joined(targets),
        token_index=batch.token_indices(sequences),
        sequences=sequences,
        owner=np.repeat(np.arange(len(sequences)), [len(part) for part in targets]),
        routes=_spread(routes, bounds[-1]) if routes else None,
    )


def _spread(parts: list[tuple[Ints, NDArray[Any]]], count: int) -> NDArray[np.int16]:
    whole = np.full((count, *parts[0][1].shape[1:]), -1, np.int16)
    for rows, values in parts:
        whole[rows] = values
    return whole
