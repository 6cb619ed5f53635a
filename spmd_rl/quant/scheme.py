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
from spmd_rl.config.quant import FORMATS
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
_NAMED = dict(zip(FORMATS, [(NVFP4, None), (NVFP4, NVFP4), (FP8, FP8), (INT4, None)], strict=True))


@dataclass(frozen=True)
class Scheme:
    formats: dict[tuple[Site, Role], Format]

    def sites(self, role: Role) -> list[Site]:
        return [site for site, own in self.formats if own == role]

    def counts(self) -> Counter[str]:
        """Each expert has its own weight quantizers. A layer's experts have their input quantizers in common."""
        return self.counted((site, role, i) for site, role in self.formats for i in range(size_of(site, role)))

    def counted(self, quantizers: Iterable[tuple[Site, Role, int]]) -> Counter[str]:
        return Counter(
            f"{self.formats[site, role].kind.upper()} {'expert ' * (site.experts > 0)}{role}"
            for site, role, _ in quantizers
        )

    def fingerprint(self) -> str:
        entries = sorted(f"{site.key} {role} {x.kind} {x.block}" for (site, role), x in self.formats.items())
        return hashlib.sha256("\n".join(entries).encode()).hexdigest()


@dataclass(frozen=True)
class Quantization:
    """All that a trainer needs."""

    scheme: Scheme
    refresh_every: int = 1  # updates
    calibration: Batch | None = None  # for a scheme with input quantizers


def size_of(site: Site, role: Role) -> int:
    """Its number of quantizers."""
    return max(site.experts, 1) if role == "weight" else 1


def describe_counts(counts: Counter[str]) -> str:
    return f"{counts.total()} quantizers: " + ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items()))


def resolve(config: QuantConfig, model: Architecture) -> Scheme:
    """Raises `UsageError` for a scheme that we cannot honour, or that would quantize nothing."""
    sites, source = sites_of(model), f"--quant.format {config.format}"
    if config.format in _NAMED:
        rules = [Rule(f"*{role}_quantizer", True, x) for role, x in zip(ROLES, _NAMED[config.format], strict=True) if x]
    else:
        rules = read_rules(Path(config.format or "").expanduser().resolve())
        _check_other_quantizers(rules, sites, config)
    others = [name for names in _OTHER_QUANTIZERS.values() for name in names]
    for pattern in config.exclude:
        if not (_is_excluded(others, [pattern]) or any(_is_excluded(site.aliases, [pattern]) for site in sites)):
            example = f"{sites[-1].stored[0].format(0)} or {sites[-1].name}"
            raise UsageError(f"--quant.exclude {pattern} matches no layer; their names are like {example}")

    attending = {at for at, blocks in enumerate(model.layers) if "attention" in blocks}
    formats: dict[tuple[Site, Role], Format] = {}
    for site in sites:
        feeds_attention = site.layer not in attending and site.layer + 1 in attending
        is_spared = config.spare_attention and (".self_attention." in site.name or feeds_attention)
        is_spared |= site.name.endswith(".rate_proj")  # a row for each head is too few for vLLM's kernels
        for role in () if is_spared or _is_excluded(site.aliases, config.exclude) else ROLES:
            if (chosen := _chosen(rules, _quantizers(site, role))) is not None:
                _check_format(source, site, role, chosen)
                formats[site, role] = chosen
    if not formats:
        raise UsageError(f"{source} quantizes no layer{', after the exclusions' * bool(config.exclude)}")
    return Scheme(formats)


def check_blocks(scheme: Scheme, flag: str, tp: int, expert_tp: int) -> None:
    """A block that straddled two ranks would make the result depend on the layout."""
    for (site, _), each in scheme.formats.items():
        ranks = (expert_tp if site.experts else tp) if site.is_output else 1
        if each.block and ranks > 1 and site.width % (ranks * each.block):
            raise UsageError(
                f"{flag} {tp} leaves a rank {site.width} / {ranks} inputs of {site.key}, which is no multiple of "
                f"{each.kind.upper()}'s block of {each.block}; lower it, or name that layer in --quant.exclude"
            )


def _quantizers(site: Site, role: str) -> list[str]:
    return [f"{alias}.{role}_quantizer" for alias in site.aliases]


def _chosen(rules: list[Rule], quantizers: list[str]) -> Format | None:
    enabled, chosen = False, Format("INT8, ModelOpt's default")
    for rule in (rule for rule in rules if rule.matches(quantizers)):
        enabled, chosen = rule.enable, rule.format or chosen
    return chosen if enabled else None


def _is_excluded(names: list[str], patterns: Iterable[str]) -> bool:
    """A pattern may match any run of a name's dotted parts."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns for name in names)


def _check_format(source: str, site: Site, role: Role, chosen: Format) -> None:
    if chosen.kind not in ("nvfp4", "fp8") and (chosen.kind, role) != ("int4", "weight"):
        raise UsageError(
            f"{source} asks for {chosen.kind} on the {role} of {site.key}; supported are NVFP4 with dynamic blocks, "
            "per-tensor FP8, and for weights blockwise INT4"
        )
    if chosen.kind == "nvfp4" and site.width % chosen.block:
        raise UsageError(
            f"{source}: the {site.width} inputs of {site.key} are no multiple of {chosen.block}; "
            "name that layer in --quant.exclude"
        )


def _check_other_quantizers(rules: list[Rule], sites: list[Site], config: QuantConfig) -> None:
    """A wide pattern passes them by. One that matches nothing else must mean them."""
    ours = [name for site in sites for role in ROLES for name in _quantizers(site, role)]
    aimed = [rule for rule in rules if not (rule.enable and rule.matches(ours))]
    outputs = {"a projection's output": [name for site in sites for name in _quantizers(site, "output")]}
    for what, names in (_OTHER_QUANTIZERS | outputs).items():
        if _chosen(aimed, names) and not _is_excluded(names, config.exclude):
            pattern = next(rule.pattern for rule in reversed(aimed) if rule.matches(names))
            raise UsageError(
                f"--quant.format {config.format} quantizes {what} (`{pattern}`), which is not supported; "
                "turn that entry off"
            )
