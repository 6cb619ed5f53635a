"""Where the values of a rank's parameters lie within Hugging Face's whole tensors."""

from collections.abc import Iterable, Iterator, Mapping
from math import prod
from typing import Any

from torch import Tensor

from spmd_rl.model.names import HEAD, Names
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.trainer.megatron.convert import Shard
from spmd_rl.trainer.megatron.optimizer import Slice
from spmd_rl.trainer.slices import Box


def placed(model: Pretrained, shards: Iterable[Shard], slices: Mapping[Any, Slice]) -> Iterator[tuple[Box, Tensor]]:
    """Views of the parameters' `slices`, each with the box that it fills. The vocabulary's padding is left out."""
    for shard in (shard for shard in shards if shard.parameter in slices):
        start, values = slices[shard.parameter]
        for box in (part for block in _boxes(model, shard) for part in block.within(start, start + len(values))):
            yield box, values.detach()[box.start - start : box.end - start].view(box.shape)


def _boxes(model: Pretrained, shard: Shard) -> Iterator[Box]:
    """What the shard is made of, with the flattened parameter as the buffer."""
    rows, *columns = shape = tuple(shard.of(shard.parameter).shape)
    start, (rank, ranks) = (shard.expert or 0) * prod(shape), shard.place
    if shard.names.split == "columns":
        yield Box(shard.names.stored[0], (rows, columns[0] * ranks), (0, columns[0] * rank), shape, start)
        return
    for name, total, first, count in _row_runs(model, shard.names, rows, rank, ranks):
        kept = max(min(count, total - first), 0)  # not the vocabulary's padding
        yield Box(name, (total, *columns), (first, *[0] * len(columns)), (kept, *columns), start)
        start += count * prod(columns)


def _row_runs(model: Pretrained, names: Names, rows: int, rank: int, ranks: int) -> Iterator[tuple[str, int, int, int]]:
    """A rank's `rows`, as runs from whole tensors: each one's name and rows, and the run's first row and length."""
    sections, groups = (
        names.sections or ((rows * ranks // len(names.stored),),) * len(names.stored),
        names.groups or ranks,
    )
    for group in range(rank * groups // ranks, (rank + 1) * groups // ranks):
        for name, runs in zip(names.stored, sections, strict=True):
            total = model.config.vocab_size if name in (model.embedding, HEAD) else sum(runs)
            for at, size in enumerate(runs):
                yield name, total, sum(runs[:at]) + group * size // groups, size // groups
