"""On a CPU, vLLM cannot split experts over ranks, and refuses those that have no gate.

Its expert kernel ignores which experts a rank holds, and packs private copies of the weights. Its
communicator lacks the two exchanges of unequal sizes by which data-parallel engines send tokens to the experts.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from spmd_rl.compat.vllm import expert_products
from spmd_rl.kernels.plain import clamped_swiglu

if TYPE_CHECKING:
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts


def apply_experts(
    experts: CPUUnquantizedExperts,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: MoEActivation,
    expert_map: Tensor | None,
    **__: object,
) -> None:
    """Write this rank's experts' part of the output. `topk_weights` and `topk_ids` are [tokens, chosen experts]."""
    local = topk_ids if expert_map is None else expert_map[topk_ids]  # -1 for another rank's
    width = w2.shape[2]
    total = torch.zeros_like(hidden_states)  # `output` may be the input's memory
    for expert in local[local >= 0].unique().tolist():
        tokens, choices = (local == expert).nonzero(as_tuple=True)
        mixed = _product(hidden_states[tokens], w1, experts.w1_bias, expert)
        if activation.value == "swigluoai":
            mixed = clamped_swiglu(mixed)
        elif activation.value == "gelu_tanh":
            mixed = functional.gelu(mixed[:, :width], approximate="tanh") * mixed[:, width:]
        elif mixed.shape[1] > width:  # it is gated
            mixed = functional.silu(mixed[:, :width]) * mixed[:, width:]
        else:
            mixed = mixed.relu().square()
        part = _product(mixed, w2, experts.w2_bias, expert) * topk_weights[tokens, choices, None]
        total.index_add_(0, tokens, part.to(total.dtype))
    output.copy_(total)


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None, expert: int) -> Tensor:
    change = expert_products.change_of(weight)
    output = functional.linear(change.prepare(rows), weight[expert], None if bias is None else bias[expert])
    if change.low_rank is None:
        return output
    first, second, scale = change.low_rank
    return output.addmm_(rows @ first[expert].T, second[expert].T, alpha=scale)


def _all_gatherv(communicator: CpuCommunicator, tensors: list[Tensor], dim: int, sizes: list[int]) -> list[Tensor]:
    gathered = [tensor.new_zeros(sum(sizes), *tensor.shape[1:]) for tensor in tensors]
    for complete, local in zip(gathered, tensors, strict=True):
        complete.split(sizes)[communicator.rank_in_group].copy_(local)
        dist.all_reduce(complete, group=communicator.device_group)
    return gathered


def _reduce_scatterv(communicator: CpuCommunicator, tensor: Tensor, dim: int, sizes: list[int]) -> Tensor:
    dist.all_reduce(tensor, group=communicator.device_group)
    return tensor.split(sizes)[communicator.rank_in_group]


def apply() -> None:
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    check = cpu_moe.FusedMoEConfig.__post_init__

    def check_without_refusal(config: cpu_moe.FusedMoEConfig) -> None:
        with contextlib.suppress(NotImplementedError):  # its last statement
            check(config)

    cpu_moe.FusedMoEConfig.__post_init__ = check_without_refusal
    for experts in (cpu_moe.CPUUnquantizedExperts, cpu_moe.X86CPUUnquantizedExperts):
        experts.is_supported_config = staticmethod(lambda *_: (True, None))
    cpu_moe.CPUUnquantizedExperts.process_weights_after_loading = lambda *_: None
    cpu_moe.CPUUnquantizedExperts.apply = apply_experts
    CpuCommunicator.all_gatherv = _all_gatherv
    CpuCommunicator.reduce_scatterv = _reduce_scatterv
