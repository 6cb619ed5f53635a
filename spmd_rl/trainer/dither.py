"""Starts each fp32 master weight at a random point among those that round to its 16-bit weight.

A master that starts on the weights' grid must move half a step of it before the model changes at all, which takes many
updates at RL's learning rates. From a random point, a weight's expected change is its master's from the first update.
"""

import hashlib

import torch
from torch import Tensor

from spmd_rl.model.merge import dropped_bits
from spmd_rl.trainer.slices import Box

_CHUNK = 2**22  # values at a time; each takes a few int64 temporaries

# SplitMix64's constants, as int64, whose arithmetic wraps as that of uint64 does.
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_FIRST_FACTOR = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_FACTOR = 0x94D049BB133111EB - 2**64


def dither(
    master: Tensor, box: Box, seed: int, device: torch.device | None = None, dtype: torch.dtype = torch.bfloat16
) -> None:
    """Add a random offset, in place, to each value of `master`, which holds the `box` of a tensor. Zeros stay zero.

    An offset follows from the seed, the tensor's name and the value's index in it, so every layout gets the same.
    The weights' `dtype` lacks fp32's last n bits, so any offset of less than 2**(n - 1) on the bits rounds back.
    The offsets are computed on the `device`, wherever the master lies.
    """
    key = int.from_bytes(hashlib.sha256(f"{seed}/{box.name}".encode()).digest()[:8], signed=True)
    gathered = master.contiguous()
    for start in range(0, master.numel(), _CHUNK):
        chunk = gathered.view(-1)[start : start + _CHUNK]
        values = chunk.to(device)
        indices = box.places(torch.arange(start, start + len(chunk), device=values.device))
        bits = values.view(torch.int32) + _random_offsets(indices, key, dropped_bits(dtype)) * (values != 0)
        chunk.copy_(bits.view(torch.float32))
    if gathered is not master:
        master.copy_(gathered)


def _random_offsets(indices: Tensor, key: int, bits: int) -> Tensor:
    """Return the top `bits` of SplitMix64 at these indices, which are the same on every device."""
    state = indices * _GOLDEN_GAMMA + key
    state = (state ^ _shift_right_unsigned(state, 30)) * _FIRST_FACTOR
    state = (state ^ _shift_right_unsigned(state, 27)) * _SECOND_FACTOR
    return (state >> (64 - bits)).clamp(min=1 - 2 ** (bits - 1)).int()  # the lowest would be a tie


def _shift_right_unsigned(values: Tensor, bits: int) -> Tensor:
    return (values >> bits) & (2 ** (64 - bits) - 1)
