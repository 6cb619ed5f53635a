"""Mamba-2's recurrence, token by token. As a program, it checks the Triton scan in Triton's interpreter."""

import contextlib
from types import SimpleNamespace

import torch


def scan_arguments(length):
    generator = torch.Generator().manual_seed(length)
    shapes = (length, 4, 16), (length, 4), (4,), (length, 2, 16), (length, 2, 16), (4,), (4,)
    x, dt, a, b, c, d, dt_bias = (torch.randn(shape, generator=generator) for shape in shapes)
    return x, dt, -(a - 2).exp(), b, c, d, dt_bias


def token_by_token(x, dt, a, b, c, d, dt_bias):
    state, outputs = torch.zeros(4, 16, 16), []
    for t, step in enumerate(torch.nn.functional.softplus(dt + dt_bias)):
        keys, queries = b[t].repeat_interleave(2, 0), c[t].repeat_interleave(2, 0)
        state = state * (step * a).exp()[:, None, None] + (step[:, None] * x[t])[..., None] * keys[:, None]
        outputs.append((state * queries[:, None]).sum(2) + d[:, None] * x[t])
    return torch.stack(outputs)


def triton_errors(device, lengths=(5, 40, 1, 24)):
    """Relative errors of the output and of each gradient, for sequences that end within chunks."""
    from spmd_rl.trainer.megatron.mamba import scan_on_gpu

    x, dt, a, b, c, d, dt_bias = arguments = [each.requires_grad_() for each in scan_arguments(sum(lengths))]
    segments = zip(*(each.split(lengths) for each in (x, dt, b, c)), strict=True)
    wanted = torch.cat([token_by_token(x, dt, a, b, c, d, dt_bias) for x, dt, b, c in segments])
    layout = SimpleNamespace(segments=torch.repeat_interleave(torch.tensor(lengths)).int().to(device))
    found = scan_on_gpu(*(each.to(device) for each in arguments), layout, 32).cpu()
    results = ([y, *torch.autograd.grad(y.square().sum(), arguments)] for y in (found, wanted))
    return [((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(*results, strict=True)]


if __name__ == "__main__":
    import spmd_rl.trainer  # noqa: F401

    torch.cuda.device = lambda _: contextlib.nullcontext()
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(multi_processor_count=4)
    errors = triton_errors("cpu")
    assert max(errors) < 1e-4, errors
