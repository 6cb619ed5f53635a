"""Adds an adapter to the weights, for those who want one plain model."""

import functools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

_NOISE_LENGTH = 1_048_573  # a prime, so that no two rows of a matrix get the same noise


def merge_adapter(
    weights: Iterable[tuple[str, Tensor]], factors: Mapping[str, Tensor], scale: float
) -> Iterator[tuple[str, Tensor]]:
    """Yield each weight with its adapter added."""
    for name, weight in weights:
        yield name, merge_weight(name, weight, factors, scale)


def merge_weight(name: str, weight: Tensor, factors: Mapping[str, Tensor], scale: float) -> Tensor:
    """Return the weight with its adapter added, if it has one, in the type and on the device that it came in."""
    module = name.removesuffix("weight")
    if f"{module}lora_A.weight" not in factors:
        return weight
    a = factors[f"{module}lora_A.weight"].to(weight.device, torch.float32)
    b = factors[f"{module}lora_B.weight"].to(weight.device, torch.float32)
    total = torch.addmm(weight.float(), b, a, alpha=scale)
    if weight.dtype == torch.float32:
        return total
    return _round_stochastically(total, name, weight.dtype)


def dropped_bits(dtype: torch.dtype) -> int:
    """Count the last bits of an fp32 number that a 16-bit type has no room for."""
    return int(math.log2(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps))


def _round_stochastically(total: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    """Round to 16 bits, up or down with the odds that keep the mean. It overwrites `total`, and is the same each time.

    Most of an adapter's changes are smaller than half a step of that grid, and the nearest value would drop them.
    """
    step = 2 ** dropped_bits(dtype)
    noise = _noise(total.device).roll(zlib.crc32(name.encode()) % _NOISE_LENGTH) % step
    for bits in total.view(-1).view(torch.int32).split(_NOISE_LENGTH):
        bits.add_(noise[: len(bits)])
        bits.bitwise_and_(-step)
    return total.to(dtype)


@functools.cache
def _noise(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2**16, (_NOISE_LENGTH,), generator=generator, dtype=torch.int32).to(device)
