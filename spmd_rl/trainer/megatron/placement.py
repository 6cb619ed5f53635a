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
    if len(names.stored) == 1:  # a rank has its share of each section
        (name,), sections = names.stored, names.sections or (rows * ranks,)
        total = model.config.vocab_size if name in (model.embedding, HEAD) else rows * ranks
        for at, size in enumerate(sections):
            yield name, total, sum(sections[:at]) + rank * size // ranks, size // ranks
        return

    queries = model.head_dim * model.config.num_attention_heads // model.config.num_key_value_heads
    # QKV's pattern repeats for each key/value group.
    pattern = (queries, model.head_dim, model.head_dim) if names.split == "qkv" else (rows // 2, rows // 2)
    repeats = rows // sum(pattern)
    for repeat in range(rank * repeats, (rank + 1) * repeats):
        for name, count in zip(names.stored, pattern, strict=True):
            yield name, count * repeats * ranks, repeat * count, count
