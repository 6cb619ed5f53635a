"""Which projections are quantized, and to what. It follows from the options and the model's shape alone."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from spmd_rl.batch import Batch
from spmd_rl.config import QuantConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.architecture import Architecture
from spmd_rl.model.sites import Site, sites_of
from spmd_rl.quant.formats import FP8, INT4, NVFP4, Format, Rule
from spmd_rl.quant.modelopt_recipe import read_rules

type Role = Literal["weight", "input"]
ROLES: tuple[Role, Role] = "weight", "input"
_OTHER_QUANTIZERS = {  # that ModelOpt would make, and we do not
    "the KV cache or attention's scores": [
        f"{layer}.{name}_bmm_quantizer"
        for layer in ("decoder.layers.0.self_attention.core_attention", "model.layers.0.self_attn")
        for name in "qkvp"
    ],
    "the head": ["output_layer.weight_quantizer", "lm_head.weight_quantizer"],
    "the embeddings": ["embedding.word_embeddings.weight_quantizer", "model.embed_tokens.weight_quantizer"],
    "routers": ["decoder.layers.0.mlp.router.weight_quantizer", "model.layers.0.mlp.gate.weight_quantizer"],
    "convolutions": ["decoder.layers.0.mixer.conv1d.weight_quantizer"],
}
_NAMED_FORMATS: dict[str, dict[Role, Format]] = {  # those of `config.quant.FORMATS`
    "nvfp4-w4a16": {"weight": NVFP4},
    "nvfp4-w4a4": {"weight": NVFP4, "input": NVFP4},
    "fp8": {"weight": FP8, "input": FP8},
    "int4-w4a16": {"weight": INT4},
}


@dataclass(frozen=True)
class Scheme:
    formats: dict[tuple[Site, Role], Format]

    def sites(self, role: Role) -> list[Site]:
        """List the sites whose weight, or whose input, is quantized."""
        return [site for site, quantized_role in self.formats if quantized_role == role]

    def counts(self) -> Counter[str]:
        """Count all of the scheme's quantizers by kind."""
        quantizers = []
        for site, role in self.formats:
            quantizers += [(site, role, expert) for expert in range(count_quantizers(site, role))]
        return self.counted(quantizers)

    def counted(self, quantizers: Iterable[tuple[Site, Role, int]]) -> Counter[str]:
        """Count these quantizers by kind, such as `NVFP4 expert weight`. Each comes with its expert's number."""
        counts: Counter[str] = Counter()
        for site, role, _ in quantizers:
            what = f"expert {role}" if site.experts else role
            counts[f"{self.formats[site, role].kind.upper()} {what}"] += 1
        return counts

    def fingerprint(self) -> str:
        entries = []
        for (site, role), format_ in self.formats.items():
            entries.append(f"{site.key} {role} {format_.kind} {format_.block}")
        return hashlib.sha256("\n".join(sorted(entries)).encode()).hexdigest()


@dataclass(frozen=True)
class Quantization:
    """All that a trainer needs in order to quantize its model."""

    scheme: Scheme
    refresh_every: int = 1  # the updates between two measurements of the weights' ranges
    calibration: Batch | None = None  # for a scheme with input quantizers


def count_quantizers(site: Site, role: Role) -> int:
    """Each expert has its own weight quantizer. A layer's experts have one input quantizer in common."""
    if role == "weight" and site.experts:
        return site.experts
    return 1


def describe_counts(counts: Counter[str]) -> str:
    return f"{counts.total()} quantizers: " + ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items()))


def resolve(config: QuantConfig, model: Architecture) -> Scheme:
    """Return the scheme that the options ask for. Refuses one that we cannot honour, or that quantizes nothing."""
    assert config.format is not None
    source = f"--quant.format {config.format}"
    sites = sites_of(model)
    if config.format in _NAMED_FORMATS:
        named = _NAMED_FORMATS[config.format]
        rules = [Rule(f"*{role}_quantizer", True, format_) for role, format_ in named.items()]
    else:
        rules = read_rules(Path(config.format).expanduser().resolve())
        _check_other_quantizers(rules, sites, config)
    _check_exclusions(config.exclude, sites)

    formats: dict[tuple[Site, Role], Format] = {}
    for site in sites:
        if _is_spared(site, model, config):
            continue
        for role in ROLES:
            format_ = _apply_rules(rules, _quantizer_names([site], role))
            if format_ is not None:
                _check_format(source, site, role, format_)
                formats[site, role] = format_
    if not formats:
        message = f"{source} quantizes no layer"
        if config.exclude:
            message += ", after the exclusions"
        raise UsageError(message)
    return Scheme(formats)


def check_blocks(scheme: Scheme, flag: str, tp: int, expert_tp: int) -> None:
    """Refuse a layout in which a block straddles two ranks, since the result would then depend on the layout."""
    for (site, _), format_ in scheme.formats.items():
        if not (site.is_output and format_.block):  # only an output projection has its inputs split
            continue
        ranks = expert_tp if site.experts else tp
        if ranks > 1 and site.width % (ranks * format_.block):
            raise UsageError(
                f"{flag} {tp} leaves a rank {site.width} / {ranks} inputs of {site.key}, which is no multiple of "
                f"{format_.kind.upper()}'s block of {format_.block}; lower it, or name that layer in --quant.exclude"
            )


def _is_spared(site: Site, model: Architecture, config: QuantConfig) -> bool:
    """Tell whether a site stays unquantized, whatever the rules say."""
    if _is_excluded(site.aliases, config.exclude):
        return True
    if site.name.endswith(".rate_proj"):  # a row for each head is too few for vLLM's kernels
        return True
    if ".self_attention.to_" in site.name:  # to and from latents: decoding does not compute all of these as products
        return True
    if not config.spare_attention:
        return False
    attention_layers = {layer for layer, blocks in enumerate(model.layers) if "attention" in blocks}
    feeds_attention = site.layer not in attention_layers and site.layer + 1 in attention_layers
    return ".self_attention." in site.name or feeds_attention


def _quantizer_names(sites: list[Site], role: str) -> list[str]:
    """List all the names by which a ModelOpt recipe may mean these sites' quantizers of one role."""
    return [f"{alias}.{role}_quantizer" for site in sites for alias in site.aliases]


def _apply_rules(rules: list[Rule], names: list[str]) -> Format | None:
    """Return the format that the rules leave the quantizer of these names with, or None if they leave it off."""
    is_enabled = False
    format_ = Format("INT8, ModelOpt's default")
    for rule in rules:
        if rule.matches(names):
            is_enabled = rule.enable
            format_ = rule.format or format_
    return format_ if is_enabled else None


def _is_excluded(names: list[str], patterns: Iterable[str]) -> bool:
    """A pattern may match any run of a name's dotted parts."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns for name in names)


def _check_exclusions(patterns: Iterable[str], sites: list[Site]) -> None:
    """Refuse a pattern of --quant.exclude that matches nothing."""
    names = [alias for site in sites for alias in site.aliases]
    for other_names in _OTHER_QUANTIZERS.values():
        names += other_names
    for pattern in patterns:
        if not _is_excluded(names, [pattern]):
            example = f"{sites[-1].stored[0].format(0)} or {sites[-1].name}"
            raise UsageError(f"--quant.exclude {pattern} matches no layer; their names are like {example}")


def _check_format(source: str, site: Site, role: Role, format_: Format) -> None:
    is_supported = format_.kind in ("nvfp4", "fp8") or (format_.kind == "int4" and role == "weight")
    if not is_supported:
        raise UsageError(
            f"{source} asks for {format_.kind} on the {role} of {site.key}; supported are NVFP4 with dynamic blocks, "
            "per-tensor FP8, and for weights blockwise INT4"
        )
    if format_.kind == "nvfp4" and site.width % format_.block:
        raise UsageError(
            f"{source}: the {site.width} inputs of {site.key} are no multiple of {format_.block}; "
            "name that layer in --quant.exclude"
        )


def _check_other_quantizers(rules: list[Rule], sites: list[Site], config: QuantConfig) -> None:
    """Refuse a recipe that aims at a quantizer that we do not make.

    A wide pattern, which also turns on one of ours, passes those by. One that matches none of ours must mean them.
    """
    supported = _quantizer_names(sites, "weight") + _quantizer_names(sites, "input")
    aimed = [rule for rule in rules if not (rule.enable and rule.matches(supported))]
    unsupported = _OTHER_QUANTIZERS | {"a projection's output": _quantizer_names(sites, "output")}
    for what, names in unsupported.items():
        if _apply_rules(aimed, names) and not _is_excluded(names, config.exclude):
            pattern = next(rule.pattern for rule in reversed(aimed) if rule.matches(names))
            raise UsageError(
                f"--quant.format {config.format} quantizes {what} (`{pattern}`), which is not supported; "
                "turn that entry off"
            )
