"""Low-rank adapters: which projections have one, how ranks split it, and how it joins the weights.

A stored matrix W with an adapter computes as W + scale * B A, for each expert by itself.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import ceil, prod
from pathlib import Path
from types import EllipsisType
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from spmd_rl.model.names import last_part
from spmd_rl.model.sites import Site

_ALIGNMENT = 8  # a grouped product needs rows of a multiple of 16 bytes


class Place(NamedTuple):
    """A rank's place among the tensor- and expert-parallel ranks that split one projection."""

    tp_rank: int = 0
    tp: int = 1
    ep_rank: int = 0
    ep: int = 1


@dataclass(frozen=True)
class Factor:
    """The matrix A [rank, columns] or B [rows, rank] of one of a site's stored modules. Experts' are stacked."""

    site: Site
    part: int  # the index into `site.stored`
    letter: Literal["A", "B"]
    rank: int

    @property
    def module(self) -> str:
        return self.site.stored[self.part]

    @property
    def name(self) -> str:
        """The name of the stored tensor. That of experts has {} for the expert's number."""
        return f"{self.module}.lora_{self.letter}.weight"

    @property
    def names(self) -> list[str]:
        """The names of the stored tensors: one, or one for each expert."""
        return [self.name.format(expert) for expert in range(self.site.experts or 1)]

    @property
    def shape(self) -> tuple[int, ...]:
        rows = sum(self.site.rows[self.part])
        matrix = (self.rank, self.site.width) if self.letter == "A" else (rows, self.rank)
        if self.site.experts:
            return (self.site.experts, *matrix)
        return matrix

    @property
    def is_split(self) -> bool:
        """Whether tensor parallelism cuts it. It cuts A where it cuts W's columns, and B where it cuts W's rows."""
        if self.site.is_whole:
            return False
        if self.site.is_output:
            return self.letter == "A"
        return self.letter == "B"

    def index(self, place: Place) -> tuple[slice | Tensor | EllipsisType, ...]:
        """Return the index of a rank's values within the full factor."""
        experts = []
        if self.site.experts:
            experts.append(_share_of(self.site.experts, place.ep_rank, place.ep))
        if not self.is_split or place.tp == 1:
            return (*experts, ...)
        if self.letter == "A":
            return (*experts, slice(None), _share_of(self.site.width, place.tp_rank, place.tp))

        sections = self.site.rows[self.part]
        if len(sections) == 1:
            return (*experts, _share_of(sections[0], place.tp_rank, place.tp))
        rows = torch.arange(sum(sections)).split(list(sections))
        shares = [section[_share_of(len(section), place.tp_rank, place.tp)] for section in rows]
        return (*experts, torch.cat(shares))

    def size(self, place: Place) -> int:
        """Count the values that one rank holds."""
        size = prod(self.shape)
        if self.is_split:
            size //= place.tp
        if self.site.experts:
            size //= place.ep
        return size


def _share_of(size: int, rank: int, ranks: int) -> slice:
    return slice(size * rank // ranks, size * (rank + 1) // ranks)


type Factors = Mapping[Factor, Tensor]  # all of one site's


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    targets: Mapping[Site, tuple[int, ...]]  # the parts of each site that have one
    stored: Mapping[str, Tensor] | None = None  # the factors that it starts from; a new one changes nothing at first
    source: str = ""  # the name of the adapter that has those
    checkpoint: Path | None = None  # if that is a checkpoint of ours
    score_head: Tensor | None = None  # [1, hidden] which a reward model's adapter stores whole, beside its factors

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def factors(self, *sites: Site) -> list[Factor]:
        """List the factors of these sites, or of all sites."""
        factors = []
        for site in sites or self.targets:
            for part in self.targets[site]:
                factors.append(Factor(site, part, "A", self.rank))
                factors.append(Factor(site, part, "B", self.rank))
        return factors

    def start(self, factor: Factor, seed: int = 0) -> Tensor:
        """Return a factor's full initial value, on the host. A new A is drawn as by PEFT, and alike in every layout."""
        if self.stored is not None:
            return torch.stack([self.stored[name] for name in factor.names]).view(factor.shape)
        if factor.letter == "B":
            return torch.zeros(factor.shape)
        key = int.from_bytes(hashlib.sha256(f"{seed}/{factor.name}".encode()).digest()[:8])
        bound = factor.site.width**-0.5
        return torch.empty(factor.shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(key))

    def whole(self) -> Iterator[tuple[Site, Factors]]:
        """Yield each site with the full initial values of its factors."""
        for site in self.targets:
            yield site, {factor: self.start(factor) for factor in self.factors(site)}

    def width(self, site: Site) -> int:
        """Return the inner dimension of the two matrices that `joined` gives."""
        return ceil(len(self.targets[site]) * self.rank / _ALIGNMENT) * _ALIGNMENT

    def joined(self, site: Site, factors: Factors, tp: int, groups: int = 1) -> tuple[Tensor, Tensor]:
        """Join a rank's `factors` into one A and one B for its fused W.

        The A's are stacked, and each B is a block in the rows and columns of its part.
        With `groups`, W has that many runs of rows, each with a share of every part, as Megatron's QKV does.
        """
        width = self.width(site)
        parts = self.targets[site]
        a_factors = [factors[Factor(site, part, "A", self.rank)] for part in parts]
        b_factors = [factors[Factor(site, part, "B", self.rank)] for part in parts]
        if len(site.stored) == 1 and width == self.rank:
            return a_factors[0], b_factors[0]

        row_ranks = 1 if site.is_output or site.is_whole else tp
        stack_shape = b_factors[0].shape[:-2]  # the experts, if there are any
        blocks = [b_factors[0].new_zeros(*stack_shape, sum(sections) // row_ranks, width) for sections in site.rows]
        for number, part in enumerate(parts):
            blocks[part][..., number * self.rank : (number + 1) * self.rank] = b_factors[number]

        a = torch.cat(a_factors, -2)
        padding = width - a.shape[-2]
        if padding:
            a = functional.pad(a, (0, 0, 0, padding))
        b = torch.cat([block.unflatten(-2, (groups, -1)) for block in blocks], -2).flatten(-3, -2)
        return a, b

    def describe(self) -> str:
        modules = ", ".join(dict.fromkeys(last_part(factor.module) for factor in self.factors()))
        count = sum(prod(factor.shape) for factor in self.factors())
        description = f"rank {self.rank}, alpha {self.alpha:g}, on {modules}: {count:,} parameters"
        if self.source:
            description += f", from {self.source}"
        return description

    @cached_property
    def identity(self) -> dict[str, str]:
        """What a resumed run must not change, by flag."""
        targets = hashlib.sha256(" ".join(factor.name for factor in self.factors()).encode())
        start = hashlib.sha256()
        if self.stored is not None:
            for name in sorted(self.stored):
                first_values = self.stored[name].reshape(-1)[:256]
                start.update(name.encode() + first_values.float().numpy().tobytes())
        if self.score_head is not None:
            start.update(self.score_head.float().numpy().tobytes())
        return {
            "--lora.rank": str(self.rank),
            "--lora.alpha": str(self.alpha),
            "--lora.targets": targets.hexdigest(),
            "--lora.adapter": start.hexdigest(),
        }


def by_name(sites: Iterable[tuple[Site, Factors]]) -> Iterator[tuple[str, Tensor]]:
    """Yield full factors under the names that they are stored by, an expert at a time."""
    for _, factors in sites:
        for factor, values in factors.items():
            if factor.site.experts:
                yield from zip(factor.names, values, strict=True)
            else:
                yield factor.name, values
