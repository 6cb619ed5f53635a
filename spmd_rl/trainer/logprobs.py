"""Logprobs and entropy straight from hidden states, a chunk of tokens at a time.

The forward pass keeps a few numbers per token. Unless there is room for all logits, it keeps only those of the chunk
that it ends with, and the backward pass projects the others again. A frozen head spares that: its forward pass keeps
each logprob's gradient by the hidden state. Under tensor parallelism a rank holds a slice of the vocabulary, and the
ranks exchange only per-token numbers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spmd_rl.batch import Sampling
from spmd_rl.kernels import softmax
from spmd_rl.kernels.plain import add_product, fused
from spmd_rl.kernels.softmax import EXCLUDED


@dataclass(frozen=True)
class Head:
    """This rank's rows of the output projection."""

    weight: Tensor  # [rows, hidden]
    vocab_size: int  # of the whole model; rows past it are padding
    chunk_tokens: int
    group: dist.ProcessGroup | None = None  # the ranks that hold the other rows
    grad_buffer: Tensor | None = None  # fp32; if given, the weight's gradient is added here and not returned
    keeps_logits: bool = False  # of all chunks, for the backward pass

    @property
    def first_id(self) -> int:
        return 0 if self.group is None else self.group.rank() * len(self.weight)

    def chunks(self, hidden: Tensor) -> list[slice]:
        return [slice(start, start + self.chunk_tokens) for start in range(0, len(hidden), self.chunk_tokens)]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = hidden @ self.weight.T
        logits[:, max(self.vocab_size - self.first_id, 0) :].fill_(EXCLUDED)
        return logits

    def reduced(self, values: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.group is not None and self.group.size() > 1:
            dist.all_reduce(values, op, self.group)
        return values

    def gathered(self, columns: Tensor) -> Tensor:
        if self.group is None or self.group.size() == 1:
            return columns
        parts = [torch.empty_like(columns) for _ in range(self.group.size())]
        dist.all_gather(parts, columns, self.group)
        return torch.cat(parts, 1)


def token_logprobs(hidden: Tensor, head: Head, ids: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """The fp32 logprobs of `ids` [tokens, k] and the entropy [tokens], given `hidden` [tokens, hidden].

    Collective over the head's group. Column 0 of `ids` is the token that was sampled. It always counts
    as kept by top-k and top-p, since the generator's cut may have fallen a rounding error away from ours.
    """
    return _TokenLogprobs.apply(hidden, head.weight, head, ids, sampling)


@torch.no_grad()
def likeliest_ids(hidden: Tensor, head: Head, count: int) -> Tensor:
    """The `count` ids with the highest logits for each token, [tokens, count]. Collective over the head's group."""
    own = min(count, len(head.weight))
    values, ids = hidden.new_empty(len(hidden), own), hidden.new_empty(len(hidden), own, dtype=torch.int64)
    for chunk in head.chunks(hidden):
        values[chunk], ids[chunk] = head.logits(hidden[chunk]).topk(own)
    values, ids = head.gathered(values), head.gathered(ids + head.first_id)
    return ids.gather(1, values.sort(dim=1, descending=True, stable=True).indices[:, :count])


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, _: Tensor, head: Head, ids: Tensor, sampling: Sampling) -> Any:
        columns, scale = ids - head.first_id, 1 / sampling.temperature
        floor, normalizer, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3))
        picked, slopes = hidden.new_empty(ids.shape, dtype=torch.float32), None
        if ctx.needs_input_grad[0] and not head.weight.requires_grad and ids.shape[1] == 1:
            slopes = torch.empty_like(hidden)
        ctx.kept = []
        for chunk in reversed(head.chunks(hidden)):
            logits = head.logits(hidden[chunk])
            if ctx.needs_input_grad[0] and slopes is None and (head.keeps_logits or not chunk.start):
                ctx.kept.append(logits)
            floor[chunk] = cut = _lowest_kept(logits, head, sampling)
            sampled = _own(columns[chunk, 0])
            normalizer[chunk], entropy[chunk] = _over_ranks(head, *_statistics(logits, cut, sampled, scale))
            index, here = _within(columns[chunk], logits)
            picked[chunk] = logits.gather(1, index).float() * scale * here
            if slopes is not None:
                one, zero = torch.ones_like(cut), torch.zeros_like(cut)
                per_token = cut, sampled, normalizer[chunk], entropy[chunk], one, one, zero
                torch.mm(_gradient(logits, scale, *map(_own, per_token)), head.weight, out=slopes[chunk])
        ctx.head, ctx.scale = head, scale
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, columns, floor, normalizer, entropy, slopes)
        return head.reduced(picked) - normalizer[:, None], entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> Any:
        hidden, columns, floor, normalizer, entropy, slopes = ctx.saved_tensors
        head: Head = ctx.head
        d_logprobs = entropy.new_zeros(columns.shape) if d_logprobs is None else d_logprobs
        if slopes is not None and d_entropy is None:
            return head.reduced(torch.mul(slopes, d_logprobs, out=torch.empty_like(slopes))), None, None, None, None
        d_entropy = torch.zeros_like(entropy) if d_entropy is None else d_entropy
        d_hidden, d_weight = torch.empty_like(hidden), head.grad_buffer
        if d_weight is None and head.weight.requires_grad:
            d_weight = torch.zeros_like(head.weight, dtype=torch.float32)
        per_token = floor, columns[:, 0], normalizer, entropy, d_logprobs[:, 0], d_logprobs.sum(1), d_entropy
        for chunk in head.chunks(hidden):
            logits = ctx.kept.pop() if ctx.kept else head.logits(hidden[chunk])
            d_logits = _gradient(logits, ctx.scale, *(_own(values[chunk]) for values in per_token))
            if columns.shape[1] > 1:
                index, here = _within(columns[chunk, 1:], logits)
                d_logits.scatter_add_(1, index, (d_logprobs[chunk, 1:] * ctx.scale * here).to(d_logits.dtype))
            torch.mm(d_logits, head.weight, out=d_hidden[chunk])
            if d_weight is not None:
                add_product(d_weight, d_logits.T, hidden[chunk])
            del logits, d_logits  # or they would live beside the next chunk's
        if head.grad_buffer is not None:  # a zero still tells the weight's hooks that its gradient is ready
            d_weight = head.weight.new_zeros(()).expand_as(head.weight)
        return head.reduced(d_hidden), None if d_weight is None else d_weight.to(head.weight.dtype), None, None, None


def _own(values: Tensor) -> Tensor:
    """For a kernel, which takes no strides and is compiled anew for an address that is not aligned."""
    return values.clone(memory_format=torch.contiguous_format)


def _over_ranks(head: Head, peak: Tensor, mass: Tensor, moment: Tensor) -> tuple[Tensor, Tensor]:
    """The log of the normalizer, and the entropy. Every rank's sums move to the common peak before they add up."""
    top = head.reduced(peak.clone(), dist.ReduceOp.MAX)
    shift = peak - top
    mass, moment = head.reduced(torch.stack([mass, moment + mass * shift]) * shift.exp())
    return top + mass.log(), mass.log() - moment / mass


def _within(columns: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Indices that are safe to use on `logits`, and whether each really lies on this rank."""
    index = columns.clamp(0, logits.shape[1] - 1)
    return index, index == columns


def _scaled(logits: Tensor, floor: Tensor, sampled: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    is_sampled = torch.arange(logits.shape[1], device=logits.device) == sampled[:, None]
    logits = logits.float()
    return torch.where((logits < floor[:, None]) & ~is_sampled, EXCLUDED, logits * scale), is_sampled


def _statistics(logits: Tensor, floor: Tensor, sampled: Tensor, scale: float) -> tuple[Tensor, ...]:
    if logits.is_cuda:
        return softmax.statistics(logits, floor, sampled, scale)
    scaled, _ = _scaled(logits, floor, sampled, scale)
    peak = scaled.amax(1)
    shifted = scaled - peak[:, None]
    weights = shifted.exp()
    return peak, weights.sum(1), (weights * shifted).sum(1)


def _gradient(logits: Tensor, scale: float, *per_token: Tensor) -> Tensor:
    """It may take the logits' place."""
    if logits.is_cuda:
        return softmax.gradient(logits, scale, *per_token)
    floor, sampled, normalizer, entropy, d_sampled, d_all, d_entropy = per_token
    scaled, is_sampled = _scaled(logits, floor, sampled, scale)
    logprobs = scaled - normalizer[:, None]
    pull = d_all[:, None] + d_entropy[:, None] * (logprobs + entropy[:, None])
    return ((is_sampled * d_sampled[:, None] - logprobs.exp() * pull) * scale).to(logits.dtype)


def _lowest_kept(logits: Tensor, head: Head, sampling: Sampling) -> Tensor:
    """For each token, the smallest logit that top-k and then top-p keep."""
    floor = torch.full((len(logits),), EXCLUDED / 2, device=logits.device)
    if 0 < sampling.top_k < head.vocab_size:
        floor = _highest_cut(lambda cut: head.reduced(_count_from(logits, cut)) >= sampling.top_k, logits)
    if sampling.top_p < 1:
        peak = head.reduced(logits.amax(1).float(), dist.ReduceOp.MAX)

        def mass(cut: Tensor) -> Tensor:
            return head.reduced(_mass_from(logits, cut, peak, 1 / sampling.temperature))

        needed = sampling.top_p * mass(floor)
        floor = _highest_cut(lambda cut: mass(cut) >= needed, logits)
    return floor


@fused
def _count_from(logits: Tensor, cut: Tensor) -> Tensor:
    return (logits.float() >= cut[:, None]).sum(1)


@fused
def _mass_from(logits: Tensor, cut: Tensor, peak: Tensor, scale: float) -> Tensor:
    logits = logits.float()
    return torch.where(logits >= cut[:, None], ((logits - peak[:, None]) * scale).exp(), 0).sum(1)


def _highest_cut(keeps_enough: Callable[[Tensor], Tensor], logits: Tensor) -> Tensor:
    """The highest cut in each row that still keeps enough, found bit by bit among the values of the logits' type.

    It is exact, and unlike a sort it needs neither the other ranks' logits nor a copy of ours.
    """

    def as_float(rank: Tensor) -> Tensor:  # the fp32 number with this rank among all 2**32 of them
        return torch.where(rank >= 2**31, rank - 2**31, -1 - rank).int().view(torch.float32).clone()

    rank = torch.zeros(len(logits), dtype=torch.int64, device=logits.device)
    for bit in range(31, 15 if logits.dtype == torch.bfloat16 else -1, -1):  # bf16 is the upper half of fp32
        rank += keeps_enough(as_float(rank + 2**bit)) * 2**bit
    return as_float(rank)
