"""The one product of each of vLLM's projections. An adapter or a quantizer swaps it for its own."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase

from spmd_rl.compat.vllm import expert_products
from spmd_rl.kernels.plain import LowRank
from spmd_rl.model.sites import Site

type PlainProduct = Callable[[LinearBase, Tensor, Tensor | None], Tensor]  # vLLM's own, of a layer, inputs and a bias


class Product:
    """The plain product, which every projection has until `swap_product`. A subclass overrides its methods."""

    def linear(self, plain: PlainProduct, layer: LinearBase, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return this rank's part of a linear layer's result for `inputs` [tokens, width], which vLLM then sums."""
        return plain(layer, inputs, bias)

    def low_rank(self) -> LowRank | None:
        """Return what is added to a linear layer's weight, if the product differs from the plain one only by that."""
        return None

    def expert_change(self) -> expert_products.Change:
        """Say how the product of a layer's experts differs from the plain one. vLLM's kernel computes all at once."""
        return expert_products.Change()


def find_projection(vllm_model: torch.nn.Module, site: Site) -> tuple[torch.nn.Module, str]:
    """Return the module that holds the site's weight, and the weight's name within it."""
    path, _, weight_name = site.served.rpartition(".")
    return vllm_model.get_submodule(path), weight_name


def swap_product(vllm_model: torch.nn.Module, site: Site, product: Product) -> None:
    """Make a projection compute with `product`. This must come before any CUDA graph is captured."""
    layer: LinearBase
    layer, weight_name = find_projection(vllm_model, site)
    if site.experts:
        expert_products.set_change(layer, weight_name, product.expert_change())
        return
    if not has_plain_product(layer):
        raise ValueError(f"{site.served} has a swapped product already, and can have only one")
    layer.quant_method.swapped_product = product
    layer.quant_method.apply = functools.partial(product.linear, layer.quant_method.apply)


def has_plain_product(layer: LinearBase) -> bool:
    return not hasattr(layer.quant_method, "swapped_product")


def low_rank_of(layer: LinearBase) -> LowRank | None:
    if has_plain_product(layer):
        return None
    return layer.quant_method.swapped_product.low_rank()
