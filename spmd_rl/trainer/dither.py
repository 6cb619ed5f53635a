"""Starts each fp32 master at a random point among those that round to its bf16 weight.

A master that starts on bf16's grid must move half a step of it before the model changes at all, which at RL's rates
takes many updates. From a random point, a weight's expected change is its master's from the first update on.
"""

import hashlib

import torch
from torch import Tensor

from spmd_rl.trainer.slices import Box

_CHUNK = 2**22  # values at a time; each takes a few int64 temporaries
_GOLDEN, _FIRST, _SECOND = (x - 2**64 for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def dither(master: Tensor, box: Box, seed: int, device: torch.device | None = None) -> None:
    """In place, for the `box` of a tensor. A value's offset follows from the seed, the tensor's name and its place.

    bf16 is the upper half of fp32, so any offset of less than 2**15 on the bits rounds back. Zeros stay.
    The offsets are worked out on the `device`, wherever the master lies.
    """
    key = int.from_bytes(hashlib.sha256(f"{seed}/{box.name}".encode()).digest()[:8], signed=True)
    for start in range(0, master.numel(), _CHUNK):
        values = master.view(-1)[start : start + _CHUNK]
        there = values.to(device)
        places = box.places(torch.arange(start, start + len(values), device=there.device))
        values.copy_((there.view(torch.int32) + _offsets(places, key) * (there != 0)).view(torch.float32))


def _offsets(places: Tensor, key: int) -> Tensor:
    """The top 16 bits of SplitMix64, which is the same on every device. int64 wraps as its unsigned form does."""
    state = places * _GOLDEN + key
    for shift, factor in ((30, _FIRST), (27, _SECOND)):
        state = (state ^ (state >> shift) & (2 ** (64 - shift) - 1)) * factor
    return (state >> 48).clamp(min=1 - 2**15).int()  # -2**15 would be a tie
