"""Adds an adapter's products to those of vLLM's projections, whose weights stay the base's.

vLLM's own LoRA serves many adapters at once, and pays for that in every step. Here all requests have the same one.
"""

import functools
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase

from spmd_rl.compat.vllm import expert_products
from spmd_rl.generator.latent_attention import add_low_rank
from spmd_rl.generator.products import PlainProduct, Product, find_projection, swap_product
from spmd_rl.generator.sharing import has_megatrons_order
from spmd_rl.kernels.plain import LowRank, adapted_linear
from spmd_rl.model.adapter import Adapter, Factors, Place
from spmd_rl.model.sites import Site

# Limits for the runs of a `LowRank`. Beyond these, the second product loses what the first gains.
_MOST_RUNS = 4
_MOST_INNER_COLUMNS = 128


class ServedAdapter:
    """The adapter as the engine has it. `source` gives the complete factors, of which each rank keeps its part."""

    def __init__(self, adapter: Adapter, source: Callable[[], Iterable[tuple[Site, Factors]]]) -> None:
        self._adapter = adapter
        self._source = source
        self._products: dict[Site, _LowRankProduct] = {}

    def attach(self, vllm_model: torch.nn.Module) -> None:
        """Swap the targets' products. This must come after the weights, and before any CUDA graph is captured."""
        for site in self._adapter.targets:
            layer, weight_name = find_projection(vllm_model, site)
            self._products[site] = _LowRankProduct(self._adapter, site, layer, getattr(layer, weight_name).data)
            swap_product(vllm_model, site, self._products[site])

    @torch.no_grad()
    def refresh(self) -> None:
        """Collective over all ranks. Copy the present factors to where the engine reads them."""
        for site, factors in self._source():
            self._products[site].load(factors)


class _LowRankProduct(Product):
    """x (W + scale * B A)^T for one projection. Its joined A and B stay in place, since CUDA graphs read them."""

    def __init__(self, adapter: Adapter, site: Site, layer: LinearBase, weight: Tensor) -> None:
        self._adapter = adapter
        self._site = site
        *experts, rows, columns = weight.shape
        width = adapter.width(site)
        self._runs = 1
        if site.is_output and not site.experts:
            most_runs = min(_MOST_RUNS, max(_MOST_INNER_COLUMNS // width, 1))
            self._runs = math.gcd(most_runs, columns)
        self._first = weight.new_zeros(*experts, width, columns)  # A
        self._second = weight.new_zeros(*experts, rows, self._runs * width)  # B, once for each run

        if getattr(layer, "is_mla_kv_b_proj", False):  # a decode step does not call this layer
            layer.apply_mla_absorbed_kv_b_lora = functools.partial(
                add_low_rank, self._first, self._second, adapter.scale
            )

        self._row_groups = 1
        if site.experts:
            ranks = layer.moe_config
            self._place = Place(ranks.tp_rank, ranks.tp_size, ranks.ep_rank, ranks.ep_size)
        else:
            self._place = Place(layer.tp_rank, layer.tp_size)
            if has_megatrons_order(layer):
                self._row_groups = layer.num_kv_heads

    def load(self, factors: Factors) -> None:
        """Take this rank's part of the complete `factors`."""
        local = {factor: values[factor.index(self._place)].to(self._first) for factor, values in factors.items()}
        first, second = self._adapter.joined(self._site, local, self._place.tp, self._row_groups)
        self._first.copy_(first)
        self._second.unflatten(-1, (self._runs, -1)).copy_(second.unsqueeze(-2))

    def linear(self, plain: PlainProduct, layer: LinearBase, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        return adapted_linear(inputs, layer.weight, bias, self.low_rank())

    def low_rank(self) -> LowRank:
        return LowRank(self._first, self._second, self._adapter.scale)

    def expert_change(self) -> expert_products.Change:
        return expert_products.Change(low_rank=self.low_rank())
