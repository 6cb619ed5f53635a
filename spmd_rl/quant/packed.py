"""A quantized model in ModelOpt's Hugging Face form, which vLLM, SGLang and TensorRT-LLM read."""

import itertools
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from spmd_rl.errors import UsageError
from spmd_rl.model.architecture import Architecture
from spmd_rl.model.names import HEAD
from spmd_rl.model.sites import Site, sites_of
from spmd_rl.quant.formats import FP8, NVFP4, Format
from spmd_rl.quant.quantizers import E4M3_MAX, Quantizers, nvfp4_scale
from spmd_rl.quant.scheme import Scheme

_ALGORITHMS: dict[tuple[Format | None, Format | None], str] = {  # by the formats of the weight and the input
    (NVFP4, None): "W4A16_NVFP4",
    (NVFP4, NVFP4): "NVFP4",
    (FP8, FP8): "FP8",
}


def quantization_settings(scheme: Scheme, model: Architecture) -> tuple[dict[str, Any], dict[str, Any]]:
    """hf_quant_config.json, and the `quantization_config` of config.json. Refuses a scheme with no packed form."""
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format  # noqa: PLC0415

    sites = sites_of(model)
    algorithms = {site: _algorithm(scheme, site) for site in sites}
    if model.whole_architecture or not model.has_packed_form:
        raise _no_packed_form(f"a {model.whole_architecture or model.architecture}")
    for first, second in itertools.batched((site for site in sites if site.experts), 2):
        if algorithms[first] != algorithms[second]:
            raise _no_packed_form(f"experts whose two projections differ ({first.key})")

    def modules(site: Site) -> list[str]:
        return [site.key.rpartition(".")[0]] if site.experts else list(site.stored)

    plain = [name for site in sites if algorithms[site] is None for name in modules(site)]
    moe = (at for at, blocks in enumerate(model.layers) if "moe" in blocks)
    plain += [model.names(f"decoder.layers.{at}.mlp.router.weight").stored[0].removesuffix(".weight") for at in moe]
    details: dict[str, Any] = {"kv_cache_quant_algo": None, "group_size": NVFP4.block}
    details["exclude_modules"] = list(dict.fromkeys([HEAD.removesuffix(".weight"), *plain]))
    if len(used := set(algorithms.values()) - {None}) == 1:
        details["quant_algo"] = used.pop()
    else:
        entries = {x: {"quant_algo": x} | ({} if x == "FP8" else {"group_size": NVFP4.block}) for x in used}
        layers = {name: entries[x] for site, x in algorithms.items() if x is not None for name in modules(site)}
        details |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    settings = {"producer": {"name": "modelopt", "version": version("nvidia-modelopt")}, "quantization": details}
    return settings, convert_hf_quant_config_format(settings)


def packed(weights: Iterable[tuple[str, Tensor]], quantizers: Quantizers) -> Iterator[tuple[str, Tensor]]:
    """`weights` are unquantized, in the type that they were trained in."""
    from modelopt.torch.quantization.qtensor import NVFP4QTensor  # noqa: PLC0415

    for name, weight in weights:
        if (found := quantizers.site_of(name)) is None:
            yield name, weight
            continue
        site, expert = found
        amax, is_fp8 = quantizers.range_of(site, "weight", expert), quantizers.scheme.formats[site, "weight"] == FP8
        if is_fp8:
            yield name, (weight.float() * (E4M3_MAX / amax)).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
            yield f"{name}_scale", 1 / (E4M3_MAX / amax)  # to the last bit as the quantizer has it
        else:
            values, blocks, outer = NVFP4QTensor.quantize(weight, NVFP4.block, None, nvfp4_scale(amax))
            yield from {name: values._quantized_data, f"{name}_scale": blocks, f"{name}_scale_2": outer}.items()
        if site in quantizers.inputs:
            amax = quantizers.range_of(site, "input")
            yield f"{name.removesuffix('weight')}input_scale", amax / E4M3_MAX if is_fp8 else nvfp4_scale(amax)


def _algorithm(scheme: Scheme, site: Site) -> str | None:
    formats = weight, inputs = scheme.formats.get((site, "weight")), scheme.formats.get((site, "input"))
    if any(formats) and formats not in _ALGORITHMS:
        kinds = (
            f"{each.kind.upper()}{f'/{each.block}' * bool(each.block)}" if each else "unquantized"
            for each in (weight, inputs)
        )
        raise _no_packed_form("{} weights with {} inputs ({})".format(*kinds, site.key))
    return _ALGORITHMS.get(formats)


def _no_packed_form(what: str) -> UsageError:
    return UsageError(f"there is no packed form for {what}; pass --weights rounded, or --weights original")
