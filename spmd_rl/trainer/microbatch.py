"""Cuts a batch into packed micro-batches, in which sequences with the same prompt share one copy of it."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from spmd_rl.batch import Batch, Ints, Masks, Picture, Sequence, concatenate_ids, concatenate_masks
from spmd_rl.config import TrainConfig
from spmd_rl.model.picture_tokens import place_pictures
from spmd_rl.trainer.packing import pack, pack_for_ranks

_NO_PREFIX = -1
_UNKNOWN_EXPERT = -1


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
    masks: Masks = ()  # [trained]
    pictures: tuple[Picture, ...] = ()  # those whose ids are among the tokens

    def padded(self, multiple: int) -> "MicroBatch":
        """Round the length up to a multiple with untrained segments, for ranks that split the row evenly.

        Each segment repeats the first token, so that a calibration sees no activation that the batch lacks.
        """
        length = len(self.tokens)
        padding = -length % multiple
        if padding == 0:
            return self
        routes = self.routes
        if routes is not None:
            routes = np.pad(routes, [(0, padding), (0, 0), (0, 0)], constant_values=_UNKNOWN_EXPERT)
        return replace(
            self,
            tokens=np.pad(self.tokens, (0, padding), constant_values=self.tokens[0]),
            positions=np.pad(self.positions, (0, padding)),
            query_bounds=concatenate_ids([self.query_bounds, length + 1 + np.arange(padding)]),
            prefixes=np.pad(self.prefixes, (0, padding), constant_values=_NO_PREFIX),
            routes=routes,
        )


@dataclass
class _PrefixGroup:
    """All sequences that begin with one prefix. A unit is a run of sequences that `Batch.together` keeps together."""

    prefix_length: int
    tail_sizes: dict[tuple[int, ...], int] = field(default_factory=dict)  # the tokens after the prefix, by unit

    @property
    def size(self) -> int:
        return self.prefix_length + sum(self.tail_sizes.values())


@dataclass(frozen=True)
class _Bundle:
    """Sequences that share a prefix and stay in one micro-batch."""

    prefix_length: int
    members: list[int]
    size: int  # in tokens


def micro_batches(
    batch: Batch,
    sequences: Iterable[int],
    config: TrainConfig,
    budget: int,
    rank: int = 0,
    ranks: int = 1,
    multiple: int = 1,
) -> list[MicroBatch]:
    """Return this data-parallel rank's part of the given sequences. All ranks get equally many micro-batches.

    That number is a multiple of `multiple`, for a pipeline that takes them in rounds.
    """
    groups = _group_by_prefix(batch, sequences, config.share_prompts)
    bundles = _cut_into_bundles(groups, budget, ranks * multiple)
    bins = pack_for_ranks([bundle.size for bundle in bundles], budget, ranks, multiple)[rank]
    # The largest comes first, so that later ones fit into the blocks of memory that it frees.
    bins.sort(key=lambda contents: -sum(bundles[i].size for i in contents))
    result = []
    for contents in bins:
        if contents:
            result.append(_build_micro_batch(batch, [bundles[i] for i in contents]))
        else:
            result.append(filler())
    return result


def filler() -> MicroBatch:
    """Return two untrained tokens, for a rank that must take part in a pass but has no sequence."""
    empty = concatenate_ids([])
    return MicroBatch(
        tokens=np.zeros(2, np.int64),
        positions=np.arange(2),
        query_bounds=np.array([0, 2]),
        prefixes=np.array([_NO_PREFIX]),
        predictors=empty,
        targets=empty,
        token_index=empty,
        sequences=empty,
        owner=empty,
    )


def _group_by_prefix(batch: Batch, sequences: Iterable[int], share_prompts: bool) -> list[_PrefixGroup]:
    """Group the sequences that have trained tokens. A unit that shares no prefix is a group by itself."""
    groups: dict[bytes | int, _PrefixGroup] = {}
    trained = (index for index in sequences if batch.offsets[index + 1] > batch.offsets[index])
    for unit_number, indices in itertools.groupby(trained, lambda index: index // batch.together):
        unit = tuple(indices)
        members = [batch.sequences[index] for index in unit]
        prefix_length = _common_prefix_length(members) if share_prompts else 0
        key = members[0].tokens[:prefix_length].tobytes() if prefix_length else unit_number
        if key not in groups:
            groups[key] = _PrefixGroup(prefix_length)
        # The last trained token predicts nothing, so the model never sees it.
        ends = [int(np.flatnonzero(member.trained)[-1]) for member in members]
        groups[key].tail_sizes[unit] = sum(end - prefix_length for end in ends)
    return list(groups.values())


def _common_prefix_length(members: list[Sequence]) -> int:
    """Count the tokens that all can share. The one before the first trained token predicts it, so is in the tail."""
    length = min(int(member.trained.argmax()) for member in members) - 1
    for other in members[1:]:
        differing = np.flatnonzero(other.tokens[:length] != members[0].tokens[:length])
        if len(differing):
            length = int(differing[0])
    return length


def _cut_into_bundles(groups: list[_PrefixGroup], budget: int, ranks: int) -> list[_Bundle]:
    """Cut a group where it exceeds the budget, or would leave other ranks idle. Each part repeats the prefix."""
    total = sum(group.size for group in groups)
    bundles = []
    for group in groups:
        fair_share = math.ceil((total - group.prefix_length) / ranks)
        room = min(budget - group.prefix_length, fair_share)
        units = list(group.tail_sizes)
        sizes = list(group.tail_sizes.values())
        for contents in pack(sizes, max(room, 0)):
            members = [index for i in contents for index in units[i]]
            size = group.prefix_length + sum(sizes[i] for i in contents)
            shared_length = group.prefix_length if len(members) > 1 else 0
            bundles.append(_Bundle(shared_length, members, size))
    return bundles


def _build_micro_batch(batch: Batch, bundles: list[_Bundle]) -> MicroBatch:
    row = _Row(batch)
    predictors = []
    for bundle in bundles:
        predictors += row.add_bundle(bundle)
    sequences = np.array([index for bundle in bundles for index in bundle.members])
    members = [batch.sequences[index] for index in sequences]
    targets = [member.tokens[member.trained] for member in members]
    tokens = concatenate_ids(row.tokens)
    placements = place_pictures(tokens, (picture for member in members for picture in member.pictures))
    return MicroBatch(
        tokens=tokens,
        positions=concatenate_ids(row.positions),
        query_bounds=np.array(row.bounds),
        prefixes=np.array(row.prefixes),
        predictors=concatenate_ids(predictors),
        targets=concatenate_ids(targets),
        token_index=batch.token_indices(sequences),
        sequences=sequences,
        owner=np.repeat(np.arange(len(sequences)), [len(part) for part in targets]),
        routes=row.routes(),
        masks=concatenate_masks([(member.masks, len(part)) for member, part in zip(members, targets, strict=True)]),
        pictures=tuple(placement.picture for placement in placements),
    )


class _Row:
    """A micro-batch's row of tokens, while it grows by one segment at a time."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self.tokens: list[Ints] = []
        self.positions: list[Ints] = []
        self.prefixes: list[int] = []
        self.bounds = [0]
        self._routes: list[tuple[Ints, NDArray[np.integer]]] = []  # places in the row, and the experts chosen there

    def add_bundle(self, bundle: _Bundle) -> list[Ints]:
        """Add the prefix and the tails. Return, for each member, the places that predict its trained tokens."""
        prefix = _NO_PREFIX
        if bundle.prefix_length:
            prefix = len(self.prefixes)
            self._add_segment(min(bundle.members), 0, bundle.prefix_length, _NO_PREFIX, origin=0)

        # The tails that see the prefix must follow it directly, so all first contexts come before any later one.
        predictors = []
        for index in bundle.members:
            start, end = self._batch.sequences[index].contexts[0]
            predictors.append([self._add_context(index, start, end, bundle.prefix_length, prefix)])
        for index, parts in zip(bundle.members, predictors, strict=True):
            for start, end in self._batch.sequences[index].contexts[1:]:
                parts.append(self._add_context(index, start, end, 0, _NO_PREFIX))
        return [concatenate_ids(parts) for parts in predictors]

    def routes(self) -> NDArray[np.int16] | None:
        """Return the experts that the generator chose for each token, or None if no sequence has them."""
        if not self._routes:
            return None
        _, example = self._routes[0]
        routes = np.full((self.bounds[-1], *example.shape[1:]), _UNKNOWN_EXPERT, np.int16)
        for places, experts in self._routes:
            routes[places] = experts
        return routes

    def _add_context(self, index: int, start: int, end: int, prefix_length: int, prefix: int) -> Ints:
        """Add what follows the prefix in one context of a sequence. Return the places that predict trained tokens."""
        trained = np.flatnonzero(self._batch.sequences[index].trained[start:end])
        places = self._add_segment(index, start + prefix_length, start + trained[-1], prefix, origin=start)
        return places[trained - 1 - prefix_length]

    def _add_segment(self, index: int, start: int, end: int, prefix: int, origin: int) -> Ints:
        """Add the tokens [start, end) of a sequence, with positions that count from `origin`. Return their places."""
        places = np.arange(self.bounds[-1], self.bounds[-1] + end - start)
        self.tokens.append(self._batch.sequences[index].tokens[start:end])
        self.positions.append(np.arange(start, end) - origin)
        self.prefixes.append(prefix)
        self.bounds.append(self.bounds[-1] + len(places))
        routes = self._batch.per_sequence.get("routes")
        if routes is not None and routes[index] is not None:
            self._routes.append((places, routes[index][start:end]))
        return places
