"""The optimizer's state in Megatron's distributed checkpoint format, as full tensors under Hugging Face's names.

Each rank writes and reads just the slices that it updates, as boxes within those tensors. So nothing is gathered,
any layout can read what another wrote, and an export needs no model. Megatron's own reshardable form would put a
full copy of the state into every rank's host memory.
"""

import dataclasses
import json
from pathlib import Path
from pickle import UnpicklingError

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.core import CheckpointingConfig, CheckpointingException, save_config
from torch.distributed.checkpoint.api import CheckpointException

from spmd_rl.errors import RunError
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.trainer.loss_scale import LossScale
from spmd_rl.trainer.megatron.convert import Shard
from spmd_rl.trainer.megatron.optimizer import STATE_KINDS, Counts, Optimizer, Slice
from spmd_rl.trainer.megatron.placement import StoredPart, locate_records
from spmd_rl.trainer.megatron.state_writer import StateWriter, describe_record

_COUNTS = "counts.json"


def begin_save(model: Pretrained, shards: list[Shard], optimizer: Optimizer, folder: Path) -> StateWriter:
    """Write the small files into `folder`, which must exist, and return what writes this rank's tensors."""
    if dist.get_rank() == 0:
        (folder / _COUNTS).write_text(json.dumps(dataclasses.asdict(optimizer.counts)) + "\n")
        save_config(CheckpointingConfig("torch_dist"), str(folder))
    own_shards = [shard for shard in shards if not _is_duplicate(shard)]
    return StateWriter([part for kind in STATE_KINDS for part in _locate(model, own_shards, optimizer, kind)], folder)


def load(model: Pretrained, shards: list[Shard], optimizer: Optimizer, folder: Path) -> Counts:
    """Collective. Read the state into the optimizer's slices, and return the counts that go with it."""
    try:
        for kind in STATE_KINDS:
            _load_parts(_locate(model, shards, optimizer, kind), folder)
        stored = json.loads((folder / _COUNTS).read_bytes())
        return Counts(loss_scale=LossScale(**stored.pop("loss_scale", {})), **stored)
    except (CheckpointException, CheckpointingException, OSError, EOFError, ValueError, UnpicklingError) as error:
        cause: BaseException = error
        if isinstance(error, CheckpointException):
            cause, _ = next(iter(error.failures.values()))
        raise RunError(
            f"cannot read the checkpoint {folder.parent} ({cause!r:.200}); move it away to use an earlier one"
        ) from error


def _load_parts(parts: list[StoredPart], folder: Path) -> None:
    """Collective. Read each record into its place, through the host's memory if that place has gaps."""
    state: dict[str, ShardedTensor] = {}  # its keys mean nothing, since each tensor has its own name
    detours = []
    for part in parts:
        for record in part.records:
            place = record.runs_in(part.span_of(record))
            target = place
            if not place.is_contiguous():
                target = torch.empty(place.shape, dtype=place.dtype, device="cpu")
                detours.append((place, target))
            state[str(len(state))] = describe_record(part, record, target.view(record.box.shape))
    dist_checkpointing.load(state, str(folder), validate_access_integrity=False)
    for place, target in detours:
        place.copy_(target)


def _locate(model: Pretrained, shards: list[Shard], optimizer: Optimizer, kind: str) -> list[StoredPart]:
    slices = optimizer.slices(kind)
    for shard in shards:
        if kind == "weight" and not shard.parameter.requires_grad:  # it has no master, so the model's tensor is stored
            slices[shard.parameter] = Slice(0, shard.parameter.view(-1))
    return list(locate_records(model, shards, slices, kind))


def _is_duplicate(shard: Shard) -> bool:
    """Tell whether another rank writes the same values."""
    is_frozen = not shard.parameter.requires_grad
    if is_frozen and parallel_state.get_data_parallel_rank(with_context_parallel=True) > 0:
        return True
    is_replicated = shard.names.split == "none"
    return shard.is_copy or (is_replicated and shard.group.rank() > 0)
