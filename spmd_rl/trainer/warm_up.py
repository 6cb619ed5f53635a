"""Starts to compile the trainer's kernels, so that this goes on while the libraries are imported and the models load.

A kernel is compiled for the model's sizes, and for any number of tokens. So a few tokens of nothing will do.
"""

import numpy as np
import torch
from torch import Tensor

from spmd_rl.compat.triton_compiles_ahead import compiling_only
from spmd_rl.kernels import head_product, softmax
from spmd_rl.kernels.gated_units import gated_unit
from spmd_rl.kernels.heads import HeadNorms, split_heads_with_gradients
from spmd_rl.kernels.norm import forked_norm
from spmd_rl.kernels.packed_attention import AttentionOptions, Segments, packed_attention
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.fast_paths import FastPath, choose_fast_paths
from spmd_rl.system.distributed import Mesh

_TOKENS = 16


def start_compiling(model: Pretrained, mesh: Mesh) -> None:
    """Return at once. A kernel that this misses is compiled at its first launch."""
    fast_paths = choose_fast_paths(model, mesh.device.type)
    tp = mesh.parallel.tp
    hidden_size = model.config.hidden_size

    def blank(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=model.dtype, device=mesh.device, requires_grad=True)

    with compiling_only():
        if FastPath.TRAINER_ATTENTION in fast_paths and FastPath.TRAINER_HEADS in fast_paths:
            attention = model.attention
            groups = attention.groups // tp
            mixed = blank(_TOKENS, (attention.heads // tp + 2 * groups) * attention.head_dim)
            for window in set(attention.windows):
                _run_backward(_attend(model, mixed, groups, window))
        if FastPath.TRAINER_NORMS in fast_paths:
            weight = _with_buffer(blank(hidden_size))
            _run_backward(*forked_norm(blank(_TOKENS, hidden_size), weight, model.norm_eps, model.norm_offset))
        if FastPath.TRAINER_ACTIVATION in fast_paths and model.mlp_width:
            _run_backward(gated_unit(blank(_TOKENS, 2 * model.mlp_width // tp), model.activation == "geglu"))
        _run_head(blank(_TOKENS, hidden_size).detach(), model.padded_vocab_size // tp)


def _attend(model: Pretrained, mixed: Tensor, groups: int, window: int | None) -> Tensor:
    attention = model.attention
    size = attention.head_dim
    norms = None
    if attention.has_qk_norm:
        weight = _with_buffer(mixed.new_empty(size))
        norms = HeadNorms(weight, weight, model.norm_eps, model.norm_offset)
    sinks = None
    if attention.has_sinks:
        sinks = mixed.new_empty(attention.heads)
    rotations = mixed.new_empty(_TOKENS, size, dtype=torch.float32)
    query, key, value = split_heads_with_gradients(mixed, groups, rotations, norms)
    segments = Segments(np.array([0, _TOKENS]), np.array([-1]), groups, size, mixed.device)
    return packed_attention(query, key, value, segments, AttentionOptions(window, attention.scale, sinks))


def _with_buffer(weight: Tensor) -> Tensor:
    """Give a weight the buffer for its gradient that it has in the trainer."""
    weight.main_grad = torch.empty_like(weight, dtype=torch.float32)  # type: ignore[attr-defined]
    return weight.requires_grad_()


def _run_head(hidden: Tensor, rows: int) -> None:
    dtype = hidden.dtype
    logits = hidden.new_empty(_TOKENS, rows, dtype=torch.float32)
    per_token = logits.new_empty(_TOKENS)
    sampled = logits.new_empty(_TOKENS, dtype=torch.int64)
    for stored in (softmax.StoredLogits.empty(logits, dtype), None):
        softmax.statistics(logits, per_token, sampled, 1.0, stored)
        softmax.gradient(stored or logits, dtype, 1.0, per_token, sampled, *[per_token] * 5)

    if head_product.is_usable(hidden, hidden):
        weight = hidden[:1].expand(rows, -1)  # which takes no memory
        head_product.project(hidden, weight, rows, sampled, 1.0, stores=False)
        projected = head_product.project(hidden, weight, rows, sampled, 1.0, stores=True)
        assert projected.logits is not None
        softmax.gradient(projected.logits, dtype, 1.0, per_token, sampled, *[per_token] * 5)


def _run_backward(*outputs: Tensor) -> None:
    torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
