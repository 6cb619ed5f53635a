"""Reads a ModelOpt recipe with ModelOpt's own loader, which follows its imports."""

import contextlib
import io
from pathlib import Path
from typing import Any

import yaml

from spmd_rl.compat import in_order
from spmd_rl.config.limits import bounded_yaml
from spmd_rl.errors import UsageError
from spmd_rl.quant.formats import FP8, Format, Rule

_NO_EFFECT = {"enable", "effective_bits", "trt_high_precision_dtype"}  # on the values


def read_rules(path: Path) -> list[Rule]:
    """From a PTQ recipe, or from a bare `quant_cfg` with its `algorithm`. `path` must be absolute."""
    in_order.before_megatron()
    from modelopt.recipe import load_config, load_recipe  # noqa: PLC0415
    from modelopt.torch.quantization.config import QuantizeConfig  # noqa: PLC0415

    try:
        with contextlib.redirect_stdout(io.StringIO()):
            if path.is_dir() or any("metadata" in part for part in yaml.safe_load_all(bounded_yaml(path))):
                settings = load_recipe(path).quantize
            else:
                stored = load_config(path, schema_type=QuantizeConfig)
                settings = stored if isinstance(stored, QuantizeConfig) else QuantizeConfig(**stored)
    except Exception as error:  # its loader raises its own, pydantic's and YAML's
        raise UsageError(f"--quant.format {path} is not a ModelOpt quantization recipe: {error}") from None
    if "quant_cfg" not in settings.model_fields_set:
        raise UsageError(f"--quant.format {path} has no `quant_cfg`")

    algorithm = settings.algorithm
    method = algorithm.get("method") if isinstance(algorithm, dict) else getattr(algorithm, "method", algorithm)
    if method not in (None, "max"):
        raise UsageError(f"--quant.format {path} calibrates by {method}; only `max` is supported")
    linear = [entry for entry in settings.quant_cfg if "Linear" in (entry.parent_class or "Linear")]
    return [Rule(entry.quantizer_name, entry.enable, entry.cfg and _format(entry.cfg)) for entry in linear]


def _format(attributes: Any) -> Format:
    if isinstance(attributes, list):
        return Format("a sequence of quantizers")
    given = {name: x for name, x in attributes.model_dump(exclude_defaults=True).items() if name not in _NO_EFFECT}
    blocks: dict[Any, Any] = {"type": "static", **(attributes.block_sizes or {})}
    bits, size = attributes.num_bits, blocks.get(-1, 0)
    if given.keys() <= {"num_bits", "block_sizes"}:
        if bits == (2, 1) and blocks == {-1: size, "type": "dynamic", "scale_bits": (4, 3)}:
            return Format("nvfp4", size)
        if bits == (4, 3) and blocks == {"type": "static"}:
            return FP8
        if bits == 4 and blocks == {-1: size, "type": "static"}:
            return Format("int4", size)
    return Format(str({"num_bits": bits} | given))
