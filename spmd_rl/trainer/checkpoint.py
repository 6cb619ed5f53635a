"""The optimizer's state in Megatron's distributed checkpoint format, as whole tensors under Hugging Face's names.

Each rank writes and reads just the slices that it updates, as boxes within those tensors. So nothing is gathered,
any layout can read what another wrote, and an export needs no model. Megatron's own reshardable form would put a
whole copy of the state into every rank's host memory.
"""

import dataclasses
import json
from collections.abc import Iterator
from math import prod
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.core import CheckpointingException
from torch.distributed.checkpoint.api import CheckpointException

from spmd_rl.architecture import HEAD
from spmd_rl.boxes import Box
from spmd_rl.errors import RunError
from spmd_rl.pretrained import Pretrained
from spmd_rl.trainer.convert import Shard
from spmd_rl.trainer.optimizer import Counts, Optimizer

_COUNTS = "counts.json"


def save(model: Pretrained, shards: list[Shard], optimizer: Optimizer, folder: Path) -> None:
    """Collective. `folder` must exist. If any rank cannot write, all raise OSError."""
    state = _sharded_state(model, [shard for shard in shards if not _is_duplicate(shard)], optimizer)
    try:
        dist_checkpointing.save(state, str(folder), validate_access_integrity=False)  # torch checks the coverage
    except CheckpointException as error:
        raise OSError("a rank could not write its part; its log has the system's error") from error
    if dist.get_rank() == 0:
        (folder / _COUNTS).write_text(json.dumps(dataclasses.asdict(optimizer.counts)) + "\n")


def load(model: Pretrained, shards: list[Shard], optimizer: Optimizer, folder: Path) -> Counts:
    """Collective. Reads the optimizer's slices in place."""
    try:
        dist_checkpointing.load(_sharded_state(model, shards, optimizer), str(folder), validate_access_integrity=False)
        return Counts(**json.loads((folder / _COUNTS).read_bytes()))
    except (CheckpointException, CheckpointingException, OSError, EOFError, ValueError, UnpicklingError) as error:
        causes = [cause for cause, _ in error.failures.values()] if isinstance(error, CheckpointException) else [error]
        raise RunError(
            f"cannot read the checkpoint {folder.parent} ({causes[0]!r:.200}); move it away to use an earlier one"
        ) from error


def _sharded_state(model: Pretrained, shards: list[Shard], optimizer: Optimizer) -> dict[str, ShardedTensor]:
    state: dict[str, ShardedTensor] = {}
    frozen = [shard.parameter for shard in shards if not shard.parameter.requires_grad]
    slices = optimizer.slices() | {each: (0, each.numel(), {"weight": each.view(-1)}) for each in frozen}
    for shard in (shard for shard in shards if shard.parameter in slices):
        start, end, tensors = slices[shard.parameter]
        for box in (part for block in _boxes(model, shard) for part in block.within(start, end)):
            for kind, flat in tensors.items():
                data = flat.detach()[box.start - start : box.end - start].view(box.shape)
                sharded = ShardedTensor(f"{kind}/{box.name}", data, data.dtype, box.shape, box.whole, box.corner, None)
                state[str(len(state))] = sharded
    return state


def _is_duplicate(shard: Shard) -> bool:
    if not shard.parameter.requires_grad and parallel_state.get_data_parallel_rank(with_context_parallel=True):
        return True
    return shard.is_copy or (not shard.is_split and shard.mapping.tp_rank > 0)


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
