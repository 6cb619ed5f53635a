"""Adds an adapter's products to those of vLLM's projections, whose weights stay the base's.

vLLM's own LoRA serves many adapters at once, and pays for that in every step. Here all requests have the same one.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from spmd_rl.compat.vllm import expert_products
from spmd_rl.kernels.plain import adapted_product
from spmd_rl.model.adapter import Adapter, Factors, Place
from spmd_rl.model.sites import Site

_MOST_RUNS, _WIDEST_RUNS = 4, 128  # of `_inner`: beyond these, the second product loses what the first gains


class ServedAdapter:
    """`source` gives the whole factors. The engine keeps its ranks' parts of them, joined, where its graphs read."""

    def __init__(self, adapter: Adapter, source: Callable[[], Iterable[tuple[Site, Factors]]]) -> None:
        self._adapter, self._source = adapter, source
        self._joined: dict[Site, tuple[Tensor, Tensor]] = {}
        self._layouts: dict[Site, tuple[Place, int]] = {}

    def attach(self, model: Any) -> None:
        """After the weights, and before any CUDA graph is captured."""
        for site in self._adapter.targets:
            path, _, name = site.served.rpartition(".")
            layer, width = model.get_submodule(path), self._adapter.width(site)
            *experts, rows, columns = (weight := getattr(layer, name).data).shape
            fitting = min(_MOST_RUNS, _WIDEST_RUNS // width or 1)
            runs = math.gcd(fitting, columns) if site.is_output and not site.experts else 1
            first, second = weight.new_zeros(*experts, width, columns), weight.new_zeros(*experts, rows, runs * width)
            self._joined[site] = first, second
            if site.experts:
                ranks = layer.moe_config
                self._layouts[site] = Place(ranks.tp_rank, ranks.tp_size, ranks.ep_rank, ranks.ep_size), 1
                expert_products.add_low_rank(layer, name, first, second, self._adapter.scale)
                continue
            groups = layer.num_kv_heads if hasattr(layer, "output_order") else 1  # a shared QKV has Megatron's order
            self._layouts[site] = Place(layer.tp_rank, layer.tp_size), groups
            method = layer.quant_method  # whose result is not yet summed over the ranks
            method.apply = functools.partial(_adapted, first, second, self._adapter.scale)

    @torch.no_grad()
    def refresh(self) -> None:
        """Collective over all ranks."""
        for site, whole in self._source():
            (place, groups), (first, second) = self._layouts[site], self._joined[site]
            own = {factor: values[factor.index(place)].to(first) for factor, values in whole.items()}
            new_first, new_second = self._adapter.joined(site, own, place.tp, groups)
            first.copy_(new_first)
            second.unflatten(-1, (-1, new_second.shape[-1])).copy_(new_second.unsqueeze(-2))  # once for each run


def _adapted(first: Tensor, second: Tensor, scale: float, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    output = adapted_product(x, layer.weight.T, _inner(x, first, second.shape[1] // len(first)), second.T, scale)
    return output if bias is None else output.add_(bias)


def _inner(x: Tensor, first: Tensor, runs: int) -> Tensor:
    """`x @ first.T`, as the products over several runs of the columns, side by side. A repeated B then sums them.

    In a decode step the plain product is too narrow to fill a GPU, unless a further kernel adds up its parts.
    """
    if runs == 1:
        return x @ first.T
    inner = x.new_empty(len(x), runs, len(first))
    left, right = x.unflatten(1, (runs, -1)).transpose(0, 1), first.unflatten(1, (runs, -1)).permute(1, 2, 0)
    torch.bmm(left, right, out=inner.transpose(0, 1))
    return inner.flatten(1)
