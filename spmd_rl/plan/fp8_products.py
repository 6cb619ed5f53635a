"""Which projections `--train.products fp8` covers, what that changes in a rank's memory, and what it needs."""

from dataclasses import dataclass

import torch

from spmd_rl.config import RunConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.sites import Site, sites_of
from spmd_rl.plan.hardware import device_type

_ALIGNMENT = 16  # the card multiplies only matrices whose widths are multiples of this


@dataclass(frozen=True)
class Fp8Bytes:
    """What the FP8 products change on one rank."""

    weights: int = 0  # both layouts, if they are kept through a pass
    per_token: int = 0  # added to the activations that are kept for the backward pass. It is usually negative


def check_fp8_products(config: RunConfig, policy: Pretrained) -> None:
    """Refuse the option where it cannot work."""
    if config.train.products != "fp8":
        if config.train.keep_fp8_weights:
            raise UsageError("--train.keep-fp8-weights needs --train.products fp8")
        return
    flag = "--train.products fp8"
    if policy.adapter is not None:
        raise UsageError(
            f"{flag} cannot go with an adapter (--lora.rank, --lora.adapter), which has a product of its own"
        )
    if config.quant.format:
        raise UsageError(f"{flag} cannot go with --quant.format: it would round the quantized values once more")
    is_gpu = device_type(config) == "cuda"
    if policy.dtype == torch.float16 or (is_gpu and policy.dtype != torch.bfloat16):
        raise UsageError(f"{flag} needs --model.dtype bf16")
    if is_gpu and not _card_has_fp8(config):
        raise UsageError(f"{flag} needs a GPU such as the H100, H200 or B200")
    if not fp8_sites(policy, config.parallel.tp):
        raise UsageError(f"{flag} needs projections whose widths on a rank are multiples of {_ALIGNMENT}")


def _card_has_fp8(config: RunConfig) -> bool:
    if config.dry_run and config.plan.is_set:
        return config.plan.card != "a100"
    major, _ = torch.cuda.get_device_capability()
    return major >= 9


def fp8_sites(model: Pretrained, tp: int) -> list[Site]:
    """List the projections that multiply in FP8.

    Routed experts do not: each has few tokens for its weights. Nor do a delta net's rates, which are few and delicate.
    """
    sites = []
    for site in sites_of(model):
        is_aligned = all(size % _ALIGNMENT == 0 for size in _local_shape(site, tp))
        if is_aligned and not site.experts and not site.name.endswith("rate_proj"):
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
