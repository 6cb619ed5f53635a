"""Our Triton kernels run in the interpreter on a CPU, which lacks bf16, and compiled on a GPU."""

import pytest
import torch

from support.ranks import on_gpu, on_ranks

ANYWHERE = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
NARROW = {"cpu": torch.float16, "cuda": torch.bfloat16}


def run_on(device, function, *args):
    return on_gpu(function, device, *args) if device == "cuda" else on_ranks(1, function, device, *args)[0]


def watch_wide_products(device):
    """Let small shapes reach the wide products, and return the list that gets each call's arguments."""
    from spmd_rl.kernels import chaining, wide_products

    called = []
    multiply = wide_products.multiply
    wide_products.multiply = lambda *args: called.append(args) or multiply(*args)
    if device == "cpu":
        chaining.is_hopper = lambda _: True
    wide_products.count_processors = lambda _: 8
    return called


def assert_within_roundings(found, wanted, dtype, roundings=1):
    """Each tensor's error, relative to its norm."""
    for at, (ours, exact) in enumerate(zip(found, wanted, strict=True)):
        error = (ours.detach().cpu().double().view(exact.shape) - exact).norm()
        assert error <= roundings * torch.finfo(dtype).eps / 2 * exact.norm(), (at, error / exact.norm())
