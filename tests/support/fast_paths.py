"""Finds out which fast paths are in effect, by the kernels that get called."""

import functools

import torch

from spmd_rl.plan.fast_paths import FastPath


def watch_paths():
    """Return a set that gains each fast path when it first runs. Call this before any model is built."""
    from spmd_rl.generator import decode_attention, decode_pass, fused_heads, offset_norms, one_pass_sampler, strides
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
    watch(layers, "swiglu", FastPath.TRAINER_SWIGLU)
    watch(torch.cuda.CUDAGraph, "replay", FastPath.DECODE_GRAPHS)
    watch(strides, "_sample_stride", FastPath.STRIDES)
    watch(decode_attention, "paged_attention", FastPath.DECODE_ATTENTION)
    watch(fused_heads, "split_heads", FastPath.GENERATOR_HEADS)
    watch(offset_norms, "offset_norm", FastPath.GENERATOR_NORMS)
    watch(decode_pass, "add_and_normalize", FastPath.DECODE_PASS)
    watch(one_pass_sampler, "draw", FastPath.ONE_PASS_SAMPLER)
    return used
