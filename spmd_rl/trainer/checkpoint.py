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

import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.core import CheckpointingException
from torch.distributed.checkpoint.api import CheckpointException

from spmd_rl.boxes import Box
from spmd_rl.errors import RunError
from spmd_rl.pretrained import Pretrained
from spmd_rl.trainer.convert import EMBEDDING, HEAD, Shard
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
    slices = optimizer.slices()
    for shard in (shard for shard in shards if shard.parameter in slices):
        start, end, tensors = slices[shard.parameter]
        for box in (part for block in _boxes(model, shard) for part in block.within(start, end)):
            for kind, flat in tensors.items():
                data = flat.detach()[box.start - start : box.end - start].view(box.shape)
                sharded = ShardedTensor(f"{kind}/{box.name}", data, data.dtype, box.shape, box.whole, box.corner, None)
                state[str(len(state))] = sharded
    return state


def _is_duplicate(shard: Shard) -> bool:
    return shard.is_copy or (not shard.parameter.tensor_model_parallel and shard.mapping.tp_rank > 0)


def _boxes(model: Pretrained, shard: Shard) -> Iterator[Box]:
    """What the shard is made of, with the flattened parameter as the buffer."""
    parameter, names = shard.parameter, shard.mapping.hf_param
    rows, *columns = shape = tuple(shard.of(parameter).shape)
    rank, ranks = (shard.mapping.tp_rank, shard.mapping.tp_size) if parameter.tensor_model_parallel else (0, 1)
    start = (shard.expert or 0) * prod(shape)
    if columns and parameter.partition_dim == parameter.ndim - 1:
        yield Box(names, (rows, columns[0] * ranks), (0, columns[0] * rank), shape, start)
        return

    # The rows are runs from one or more tensors, in a pattern that repeats for each key/value group.
    if isinstance(names, str):
        pattern = {names: rows}
    elif "q" in names:
        queries = model.head_dim * model.config.num_attention_heads // model.config.num_key_value_heads
        pattern = {names["q"]: queries, names["k"]: model.head_dim, names["v"]: model.head_dim}
    else:
        pattern = {names["gate"]: rows // 2, names["up"]: rows // 2}
    repeats = rows // sum(pattern.values())
    for repeat in range(rank * repeats, (rank + 1) * repeats):
        for name, count in pattern.items():
            total = model.config.vocab_size if name in (EMBEDDING, HEAD) else count * repeats * ranks
            kept = max(min(count, total - repeat * count), 0)  # not the vocabulary's padding
            yield Box(name, (total, *columns), (repeat * count, *[0] * len(columns)), (kept, *columns), start)
            start += count * prod(columns)
