"""Mamba-2's state-space scan in plain torch, a chunk of tokens at a time. A GPU has Triton kernels instead."""

import torch
from torch import Tensor
from torch.nn import functional

_CHUNK_TOKENS = 32


def scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, dt_bias: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The outputs, shaped like `x`, and the last fp32 `state` [sequences, heads, head_dim, state size].

    `x` is [sequences, tokens, heads, head_dim] and `dt` [sequences, tokens, heads]. `b` and `c` are
    [sequences, tokens, groups, state size]. `a`, `d` and `dt_bias` are [heads].
    """
    steps = functional.softplus(dt.float() + dt_bias.float())
    b, c = (each.float().repeat_interleave(x.shape[2] // each.shape[2], 2) for each in (b, c))
    state = b.new_zeros(len(x), *x.shape[2:], b.shape[3]) if state is None else state.float()
    outputs = []
    chunks = (each.split(_CHUNK_TOKENS, 1) for each in (x * steps[..., None], steps * a, b, c))
    for written, log_decay, keys, queries in zip(*chunks, strict=True):
        decayed = log_decay.cumsum(1)  # since the chunk's start
        is_later = x.new_ones(written.shape[1], written.shape[1], dtype=torch.bool).triu(1)[..., None]
        between = (decayed[:, :, None] - decayed[:, None]).masked_fill(is_later, -torch.inf).exp()
        weights = torch.einsum("sthn,suhn->stuh", queries, keys) * between
        carried = torch.einsum("sthn,shpn->sthp", queries, state) * decayed.exp()[..., None]
        outputs.append(torch.einsum("stuh,suhp->sthp", weights, written) + carried)
        added = torch.einsum("suhp,suhn->shpn", written * between[:, -1, ..., None], keys)
        state = state * decayed[:, -1, :, None, None].exp() + added
    return (torch.cat(outputs, 1) + x * d.float()[:, None]).to(x.dtype), state
