"""From --lora's options to the adapter that a run trains."""

from collections.abc import Collection

from spmd_rl.config import LoraConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.adapter import Adapter
from spmd_rl.model.architecture import Architecture
from spmd_rl.model.sites import Site, sites_of

_ALL, _USUAL_ALPHA = "all-linear", 32.0

type Targets = dict[Site, tuple[int, ...]]


def chosen_adapter(model: Architecture, options: LoraConfig, start: Adapter | None) -> Adapter | None:
    """The options must agree with the adapter to `start` from."""
    if start is None:
        alpha = float(options.alpha or _USUAL_ALPHA)
        return Adapter(options.rank, alpha, _matching(model, options.targets or [_ALL])) if options.rank else None
    targets = options.targets and _matching(model, options.targets)
    given = {"rank": options.rank, "alpha": options.alpha, "targets": targets}
    if others := [f"--lora.{name}" for name, value in given.items() if value and value != getattr(start, name)]:
        raise UsageError(f"the adapter has {start.describe()}; leave out {' and '.join(others)}, or make it agree")
    return start


def targets_among(model: Architecture, modules: Collection[str]) -> Targets:
    parts = {site: [at for at, name in enumerate(site.stored) if name in modules] for site in sites_of(model)}
    return {site: tuple(each) for site, each in parts.items() if each}


def beyond_peft(model: Architecture, modules: Collection[str]) -> list[str]:
    """The family's names for those of the `modules` whose adapters PEFT does not load."""
    return [pattern for pattern in model.beyond_peft if any(_has(name, pattern) for name in modules)]


def _matching(model: Architecture, patterns: Collection[str]) -> Targets:
    modules, chosen = [name for site in sites_of(model) for name in site.stored], set[str]()
    for pattern in (each for given in patterns for each in given.split(",") if each):
        found = [name for name in modules if pattern == _ALL or _has(name, pattern)]
        if not found:
            leaves = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in modules))
            raise UsageError(
                f"--lora.targets {pattern} names none of the projections that can have an adapter: {leaves}. "
                "Embeddings, the head, routers and norms cannot"
            )
        # What PEFT cannot load must be asked for by its own name.
        chosen.update(name for name in found if all(_has(pattern, each) for each in beyond_peft(model, [name])))
    if not (targets := targets_among(model, chosen)):
        raise UsageError(f"--lora.targets {' '.join(patterns)} leaves nothing to train")
    for site in (site for site, parts in targets.items() if site.experts and len(parts) < len(site.stored)):
        leaves = " and ".join(name.rpartition(".")[2] for name in site.stored)
        raise UsageError(f"--lora.targets: PEFT loads the experts' {leaves} only together; name both, or neither")
    return targets


def _has(module: str, pattern: str) -> bool:
    """Whole parts of its name, in a row. An expert's number is no part."""
    return f".{pattern}." in f".{module.replace('.{}', '')}."
