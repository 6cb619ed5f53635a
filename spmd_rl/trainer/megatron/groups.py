"""Megatron's groups of ranks."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from spmd_rl.compat.megatron import one_world
from spmd_rl.plan.layout import expert_tp
from spmd_rl.system.distributed import Mesh


def tensor_group(of_experts: bool) -> dist.ProcessGroup:
    """Return the tensor-parallel ranks, which split a weight or all have it."""
    if of_experts:
        return parallel_state.get_expert_tensor_parallel_group()
    return parallel_state.get_tensor_model_parallel_group()


def connect(mesh: Mesh, experts: bool = False) -> None:
    """Collective. Make the groups, and use each that a step will: NCCL takes its memory for one at its first use."""
    if parallel_state.is_initialized():
        return
    parallel = mesh.parallel
    mesh.parting.callback(parallel_state.destroy_model_parallel)
    with one_world.applied():
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=parallel.tp,
            pipeline_model_parallel_size=parallel.pp,
            virtual_pipeline_model_parallel_size=parallel.vpp if parallel.vpp > 1 else None,
            context_parallel_size=parallel.cp,
            expert_model_parallel_size=parallel.ep,
            expert_tensor_parallel_size=expert_tp(parallel),
            distributed_timeout_minutes=parallel.timeout / 60,
            create_gloo_process_groups=False,
        )
    groups = [  # a dry run counts these in `count_trainer_groups`
        dist.group.WORLD,
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_context_parallel_group(),
        parallel_state.get_pipeline_model_parallel_group(),
        parallel_state.get_data_parallel_group(with_context_parallel=True),
    ]
    if experts:
        groups += [
            parallel_state.get_expert_model_parallel_group(),
            parallel_state.get_expert_tensor_parallel_group(),
            parallel_state.get_expert_tensor_and_model_parallel_group(),
            parallel_state.get_expert_data_parallel_group(),
        ]
    for group in groups:
        if dist.get_world_size(group) > 1:
            dist.all_reduce(torch.zeros(1, device=mesh.device), group=group)
