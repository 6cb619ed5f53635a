"""The optimizer's state in Megatron's distributed checkpoint format, as whole tensors under Hugging Face's names.

Each rank writes and reads just the slices that it updates, as boxes within those tensors. So nothing is gathered,
any layout can read what another wrote, and an export needs no model. Megatron's own reshardable form would put a
whole copy of the state into every rank's host memory.
"""

import dataclasses
import json
from pathlib import Path
from pickle import UnpicklingError

import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.core import CheckpointingException
from torch.distributed.checkpoint.api import CheckpointException

from spmd_rl.compat.writer_lets_go import uncopied
from spmd_rl.errors import RunError
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.trainer.megatron.convert import Shard
from spmd_rl.trainer.megatron.optimizer import KINDS, Counts, Optimizer, Slice
from spmd_rl.trainer.megatron.placement import placed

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
    kinds = {kind: optimizer.slices(kind) for kind in KINDS}
    frozen = [shard.parameter for shard in shards if not shard.parameter.requires_grad]
    kinds["weight"] |= {each: Slice(0, each.view(-1)) for each in frozen}
    tensors = [
        ShardedTensor(f"{kind}/{box.name}", uncopied(data), data.dtype, box.shape, box.whole, box.corner, None)
        for kind, slices in kinds.items()
        for box, data in placed(model, shards, slices)
    ]
    return {str(number): tensor for number, tensor in enumerate(tensors)}


def _is_duplicate(shard: Shard) -> bool:
    if not shard.parameter.requires_grad and parallel_state.get_data_parallel_rank(with_context_parallel=True):
        return True
    return shard.is_copy or (shard.names.split == "none" and shard.group.rank() > 0)
