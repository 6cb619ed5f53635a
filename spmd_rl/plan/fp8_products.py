"""Which projections `--train.products fp8` covers, and what that changes in a rank's memory."""

from dataclasses import dataclass

from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.sites import Site, sites_of

ALIGNMENT = 16  # the card multiplies only matrices whose widths are multiples of this


@dataclass(frozen=True)
class Fp8Bytes:
    """What the FP8 products change on one rank."""

    weights: int = 0  # both layouts, if they are kept through a pass
    per_token: int = 0  # added to the activations that are kept for the backward pass. It is usually negative


def fp8_sites(model: Pretrained, tp: int) -> list[Site]:
    """List the projections that multiply in FP8.

    Routed experts do not: each has few tokens for its weights. Nor do a delta net's rates, which are few and delicate,
    or the projection to latents.
    """
    sites = []
    for site in sites_of(model):
        is_aligned = all(size % ALIGNMENT == 0 for size in _local_shape(site, tp))
        if is_aligned and not site.experts and not site.is_whole and not site.name.endswith("rate_proj"):
            sites.append(site)
    return sites


def count_fp8_bytes(model: Pretrained, tp: int, layers: list[int], stream_width: int) -> Fp8Bytes:
    """Count for a rank with these layers. `stream_width` is its part of a token between two layers."""
    weights = 0
    per_token = 0
    for site in fp8_sites(model, tp):
        if site.layer not in layers:
            continue
        rows, columns = _local_shape(site, tp)
        weights += 2 * rows * columns
        per_token += columns
        # No other step keeps these inputs in the model's own type.
        if site.name.endswith(("linear_qkv", "mlp.linear_fc1")):
            per_token -= stream_width * model.dtype.itemsize
        elif site.name.endswith("linear_fc2"):
            per_token -= columns * model.dtype.itemsize
    return Fp8Bytes(weights, per_token)


def _local_shape(site: Site, tp: int) -> tuple[int, int]:
    rows = sum(sum(runs) for runs in site.rows)
    if site.is_output:
        return rows, site.width // tp
    return rows // tp, site.width
