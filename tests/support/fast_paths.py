"""Finds out which fast paths are in effect, by the kernels that get called."""

import functools

import torch

from spmd_rl.plan.fast_paths import FastPath


def watch_paths():
    """Return a set that gains each fast path when it first runs. Call this before any model is built."""
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    from spmd_rl.generator import attention as paged
    from spmd_rl.generator import decode_pass, delta_net, fused_heads, offset_norms, one_pass_sampler, strides
    from spmd_rl.trainer.megatron import attention, layers

    used = set()

    def watch(owner, name, path):
        function = getattr(owner, name)

        @functools.wraps(function)
        def note(*args, **kwargs):
            used.add(path)
            return function(*args, **kwargs)

        setattr(owner, name, note)

    watch(attention, "packed_attention", FastPath.TRAINER_ATTENTION)
    watch(attention, "split_heads_with_gradients", FastPath.TRAINER_HEADS)
    watch(layers, "forked_norm", FastPath.TRAINER_NORMS)
    watch(layers, "gated_unit", FastPath.TRAINER_ACTIVATION)
    watch(torch.cuda.CUDAGraph, "replay", FastPath.DECODE_GRAPHS)
    watch(strides, "_sample_stride", FastPath.STRIDES)
    watch(paged, "paged_attention", FastPath.PAGED_ATTENTION)
    watch(fused_heads, "split_heads", FastPath.GENERATOR_HEADS)
    watch(offset_norms, "offset_norm", FastPath.GENERATOR_NORMS)
    watch(delta_net, "delta_step", FastPath.DELTA_STEP)
    watch(decode_pass, "add_and_normalize", FastPath.DECODE_PASS)
    watch(one_pass_sampler, "draw", FastPath.ONE_PASS_SAMPLER)

    run_graph = CudaGraphManager.run_fullgraph

    def note_prompts(manager, graph):
        if graph.uniform_token_count is None:
            used.add(FastPath.PROMPT_GRAPHS)
        return run_graph(manager, graph)

    CudaGraphManager.run_fullgraph = note_prompts
    return used
