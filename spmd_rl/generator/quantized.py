"""Puts the trainer's own input quantizers in front of vLLM's projections. The weights come rounded already."""

import functools
from typing import Any

from spmd_rl.compat.vllm import expert_products
from spmd_rl.model.sites import Site

type InputQuantizers = dict[Site, Any]  # ModelOpt's


def quantize_inputs(model: Any, quantizers: InputQuantizers) -> None:
    """Before any CUDA graph is captured."""
    for site, quantizer in quantizers.items():
        path, _, weight = site.served.rpartition(".")
        if site.experts:
            expert_products.add_hook(model.get_submodule(path), weight, quantizer)
        else:
            model.get_submodule(path).register_forward_pre_hook(functools.partial(_quantized, quantizer))


def _quantized(quantizer: Any, _: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return quantizer(args[0]), *args[1:]
