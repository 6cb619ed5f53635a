"""Where the values of a rank's parameters lie within Hugging Face's whole tensors."""

from collections.abc import Iterable, Iterator, Mapping
from math import prod
from typing import Any

from torch import Tensor

from spmd_rl.architecture import HEAD
from spmd_rl.boxes import Box
from spmd_rl.pretrained import Pretrained
from spmd_rl.trainer.convert import Shard
from spmd_rl.trainer.optimizer import Slice


def placed(model: Pretrained, shards: Iterable[Shard], slices: Mapping[Any, Slice]) -> Iterator[tuple[Box, Tensor]]:
    """Views of the parameters' `slices`, each with the box that it fills. The vocabulary's padding is left out."""
    for shard in (shard for shard in shards if shard.parameter in slices):
        start, values = slices[shard.parameter]
        for box in (part for block in _boxes(model, shard) for part in block.within(start, start + len(values))):
            yield box, values.detach()[box.start - start : box.end - start].view(box.shape)


def _boxes(model: Pretrained, shard: Shard) -> Iterator[Box]:
    """What the shard is made of, with the flattened parameter as the buffer."""
    parameter, names = shard.parameter, shard.mapping.hf_param
    rows, *columns = shape = tuple(shard.of(parameter).shape)
    rank, ranks = (shard.mapping.tp_rank, shard.mapping.tp_size) if shard.is_split else (0, 1)
    start = (shard.expert or 0) * prod(shape)
    if columns and shard.is_split and parameter.partition_dim == parameter.ndim - 1:
        yield Box(names, (rows, columns[0] * ranks), (0, columns[0] * rank), shape, start)
        return
    for name, total, first, count in _row_runs(model, names, rows, rank, ranks):
        kept = max(min(count, total - first), 0)  # not the vocabulary's padding
        yield Box(name, (total, *columns), (first, *[0] * len(columns)), (kept, *columns), start)
        start += count * prod(columns)


def _row_runs(model: Pretrained, names: Any, rows: int, rank: int, ranks: int) -> Iterator[tuple[str, int, int, int]]:
    """A rank's `rows`, as runs from whole tensors: each one's name and rows, and the run's first row and length."""
    if isinstance(names, str):  # a rank has its share of each section
        sections: tuple[int, ...] = (rows * ranks,)
        if model.mamba and (".in_proj." in names or ".conv1d." in names):
            sections = model.mamba.projection_rows if ".in_proj." in names else model.mamba.conv_rows
        total = model.config.vocab_size if names in (model.embedding, HEAD) else rows * ranks
        for at, size in enumerate(sections):
            yield names, total, sum(sections[:at]) + rank * size // ranks, size // ranks
        return

    if "q" in names:  # a pattern that repeats for each key/value group
        queries = model.head_dim * model.config.num_attention_heads // model.config.num_key_value_heads
        pattern = {names["q"]: queries, names["k"]: model.head_dim, names["v"]: model.head_dim}
    else:
        pattern = {names["gate"]: rows // 2, names["up"]: rows // 2}
    repeats = rows // sum(pattern.values())
    for repeat in range(rank * repeats, (rank + 1) * repeats):
        yield from ((name, count * repeats * ranks, repeat * count, count) for name, count in pattern.items())
