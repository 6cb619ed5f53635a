"""Quantization-aware training. The model's tensors hold Q(W) at all times, and the optimizer's masters hold W.

The gradient at Q(W) updates W, which is the straight-through estimator. So a forward pass rounds no weight, the
generator reads the very values that the trainer does, and an error while generating leaves nothing to restore.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spmd_rl.errors import RunError
from spmd_rl.model.sites import Site
from spmd_rl.quant.quantizers import Quantizers
from spmd_rl.quant.scheme import Role
from spmd_rl.system.distributed import Mesh
from spmd_rl.trainer.megatron.convert import Shard
from spmd_rl.trainer.megatron.experts import GroupedExperts


class QuantizedLayers:
    """This rank's part of the scheme's projections. All methods but `round_weights` are collective."""

    def __init__(self, quantizers: Quantizers, chunks: list[Any], shards: list[Shard], mesh: Mesh) -> None:
        self.quantizers, self._mesh = quantizers, mesh
        self._weights: list[tuple[Site, int, Shard]] = []
        self._inputs: dict[Site, Any] = {}
        sites = {site.name: site for site, _ in quantizers.scheme.formats}
        for shard in shards:
            name, _, expert = shard.name.rpartition(".weight")
            if (site := sites.get(name)) is None:
                continue
            if (site, "weight") in quantizers.scheme.formats:
                self._weights.append((site, int(expert or 0), shard))
            if (site, "input") in quantizers.scheme.formats:
                self._inputs[site] = shard.module
        for site, module in self._inputs.items():
            module.register_forward_pre_hook(functools.partial(self._quantize_input, site))
        for module in (module for chunk in chunks for module in chunk.modules()):
            if isinstance(module, GroupedExperts):
                module.weighs_outputs = module.linear_fc2 in self._inputs.values()

    def counts(self) -> Counter[str]:
        """Of the quantizers that any rank has attached to a layer. Raises unless they are all of the scheme's."""
        own: list[tuple[Site, Role, int]] = [(site, "weight", expert) for site, expert, _ in self._weights]
        own += [(site, "input", 0) for site in self._inputs]
        counts = self.quantizers.scheme.counted(set().union(*self._mesh.gather_objects(own)))
        if lacking := self.quantizers.scheme.counts() - counts:
            raise RunError(f"found no layer for these quantizers: {dict(lacking)}")
        return counts

    @contextlib.contextmanager
    def calibrating(self) -> Iterator[None]:
        """Around forward passes of the unquantized model, whose largest inputs become the ranges."""
        yield
        dist.all_reduce(self.quantizers.all_ranges, dist.ReduceOp.MAX)
        for site in self.quantizers.scheme.sites("input"):
            if not 0 < (largest := self.quantizers.ranges[site, "input"].item()) < torch.inf:
                raise RunError(f"the largest input of {site.key} in the calibration is {largest}")
        self.quantizers.fix_inputs()

    @torch.no_grad()
    def measure_weights(self) -> None:
        """While the tensors hold W."""
        ranges = self.quantizers.ranges
        for site in self.quantizers.scheme.sites("weight"):
            ranges[site, "weight"].zero_()
        for site, expert, shard in self._weights:
            ranges[site, "weight"][expert] = _largest(shard.of(shard.parameter))
        dist.all_reduce(self.quantizers.all_ranges, dist.ReduceOp.MAX)

    @torch.no_grad()
    def round_weights(self) -> None:
        for site, expert, shard in self._weights:
            weight = shard.of(shard.parameter.data)
            weight.copy_(self.quantizers.rounded(site, expert, weight))

    def _quantize_input(self, site: Site, _: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.quantizers.inputs:
            return self.quantizers.inputs[site](args[0]), *args[1:]
        if args[0].numel():  # a rank's experts may get no token
            self.quantizers.ranges[site, "input"].clamp_(min=_largest(args[0]))
        return args


def _largest(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values.detach(), torch.inf).float()
