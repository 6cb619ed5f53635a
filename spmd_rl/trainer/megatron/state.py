"""The optimizer's state in Megatron's distributed checkpoint format, as full tensors under Hugging Face's names.

Each rank writes and reads just the slices that it updates, as boxes within those tensors. So nothing is gathered,
any layout can read what another wrote, and an export needs no model. Megatron's own reshardable form would put a
full copy of the state into every rank's host memory.
"""

import dataclasses
import json
from pathlib import Path
from pickle import UnpicklingError

import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.core import CheckpointingConfig, CheckpointingException, save_config
from torch.distributed.checkpoint.api import CheckpointException

from spmd_rl.compat.writer_lets_go import as_own_storage
from spmd_rl.errors import RunError
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.trainer.loss_scale import LossScale
from spmd_rl.trainer.megatron.convert import Shard
from spmd_rl.trainer.megatron.optimizer import STATE_KINDS, Counts, Optimizer, Slice
from spmd_rl.trainer.megatron.placement import locate_slices
from spmd_rl.trainer.megatron.state_writer import StateWriter

_COUNTS = "counts.json"


def begin_save(model: Pretrained, shards: list[Shard], optimizer: Optimizer, folder: Path) -> StateWriter:
    """Write the small files into `folder`, which must exist, and return what writes this rank's tensors."""
    if dist.get_rank() == 0:
        (folder / _COUNTS).write_text(json.dumps(dataclasses.asdict(optimizer.counts)) + "\n")
        save_config(CheckpointingConfig("torch_dist"), str(folder))
    state = _sharded_state(model, [shard for shard in shards if not _is_duplicate(shard)], optimizer)
    return StateWriter(list(state.values()), folder)


def load(model: Pretrained, shards: list[Shard], optimizer: Optimizer, folder: Path) -> Counts:
    """Collective. Read the state into the optimizer's slices, and return the counts that go with it."""
    try:
        dist_checkpointing.load(_sharded_state(model, shards, optimizer), str(folder), validate_access_integrity=False)
        stored = json.loads((folder / _COUNTS).read_bytes())
        return Counts(loss_scale=LossScale(**stored.pop("loss_scale", {})), **stored)
    except (CheckpointException, CheckpointingException, OSError, EOFError, ValueError, UnpicklingError) as error:
        cause: BaseException = error
        if isinstance(error, CheckpointException):
            cause, _ = next(iter(error.failures.values()))
        raise RunError(
            f"cannot read the checkpoint {folder.parent} ({cause!r:.200}); move it away to use an earlier one"
        ) from error


def _sharded_state(model: Pretrained, shards: list[Shard], optimizer: Optimizer) -> dict[str, ShardedTensor]:
    """Describe this rank's slices to Megatron. The keys of the result mean nothing: each tensor has its own name."""
    slices_by_kind = {kind: optimizer.slices(kind) for kind in STATE_KINDS}
    for shard in shards:
        if not shard.parameter.requires_grad:  # it has no master, so the model's own tensor is stored
            slices_by_kind["weight"][shard.parameter] = Slice(0, shard.parameter.view(-1))

    state: dict[str, ShardedTensor] = {}
    for kind, slices in slices_by_kind.items():
        for box, values in locate_slices(model, shards, slices):
            state[str(len(state))] = ShardedTensor(
                key=f"{kind}/{box.name}",
                data=as_own_storage(values),
                dtype=values.dtype,
                local_shape=box.shape,
                global_shape=box.tensor_shape,
                global_offset=box.corner,
                axis_fragmentations=None,
            )
    return state


def _is_duplicate(shard: Shard) -> bool:
    """Tell whether another rank writes the same values."""
    is_frozen = not shard.parameter.requires_grad
    if is_frozen and parallel_state.get_data_parallel_rank(with_context_parallel=True) > 0:
        return True
    is_replicated = shard.names.split == "none"
    return shard.is_copy or (is_replicated and shard.group.rank() > 0)
