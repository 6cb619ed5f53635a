"""The number formats from their definitions, and a Hugging Face model that computes with them."""

import functools
import re

import torch

from support import oracle

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.tensor(
    [m / 8 * 2.0**-6 for m in range(8)] + [(1 + m / 8) * 2.0**e for e in range(-6, 9) for m in range(8)]
)
E4M3 = E4M3[:-1]  # the last code is NaN
FUSED = {"k_proj": "q_proj", "v_proj": "q_proj", "gate_proj": "up_proj"}


def nearest(values, grid):
    """A tie goes to the even code."""
    order = torch.cat([grid[::2], grid[1::2]])
    size = values.abs().clamp(max=grid[-1])
    return order[(size[..., None].double() - order).abs().argmin(-1)] * values.sign()


def nvfp4(values, amax):
    blocks = values.float().unflatten(-1, (-1, 16))
    outer = amax / (6 * 448)
    scale = nearest(blocks.abs().amax(-1, keepdim=True) / (6 * outer), E4M3).clamp(min=2**-9) * outer
    return (nearest(blocks / scale, E2M1) * scale).flatten(-2)


def fp8(values, amax):
    return nearest(values.float() * (448 / amax), E4M3) * (1 / (448 / amax))


def fp8_by_row(values):
    """Each row under the least power of two that brings it within FP8's range."""
    scale = 2 ** (values.double().abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(min=-100)
    return (nearest((values / scale).float(), E4M3) * scale).float()


def int4(values, _):
    scales = [7 / block.abs().amax(1, keepdim=True) for block in values.float().split(128, 1)]
    return torch.cat([(x * scale).round() / scale for x, scale in zip(values.split(128, 1), scales, strict=True)], 1)


def fused_name(name):
    return re.sub("|".join(FUSED), lambda match: FUSED[match[0]], name)


def rounded(weights, rounding):
    """Every projection of a checkpoint. Q, K and V have one range between them, and so have gate and up."""
    ranges = {}
    for name in (name for name in weights if name.endswith("_proj.weight")):
        ranges[fused_name(name)] = max(ranges.get(fused_name(name), 0), weights[name].abs().max().float())
    return {
        name: rounding(x, ranges[fused_name(name)]).to(x.dtype) if fused_name(name) in ranges else x
        for name, x in weights.items()
    }


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def largest_inputs(folder, texts):
    """Of each projection of a dense model."""
    model = oracle.load(folder)
    found = {}

    def note(name, _, args):
        found[name] = max(found.get(name, 0), args[0].abs().max().detach())

    for name, module in projections(model).items():
        module.register_forward_pre_hook(functools.partial(note, name))
    for ids in texts:
        model(torch.tensor(ids)[None], use_cache=False)
    return found


def round_inputs(model, ranges, rounding):
    def hook(name, _, args):
        return (rounding(args[0].detach(), ranges[name]) + (args[0] - args[0].detach()),)

    for name, module in projections(model).items():
        module.register_forward_pre_hook(functools.partial(hook, name))


def unpacked(stored):
    """The plain weights of a checkpoint in ModelOpt's form."""
    weights = {}
    for name, values in stored.items():
        if values.dtype == torch.uint8:
            codes = torch.stack([values & 15, values >> 4], -1).flatten(1).long()
            scale = stored[f"{name}_scale"].float() * stored[f"{name}_scale_2"]
            weights[name] = torch.cat([E2M1, -E2M1])[codes] * scale.repeat_interleave(16, 1)
        elif "_scale" not in name:
            weights[name] = values.float() * stored[f"{name}_scale"] if f"{name}_scale" in stored else values
    return weights
