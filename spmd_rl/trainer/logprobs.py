"""Logprobs and entropy straight from hidden states, a chunk of tokens at a time.

The logits are the product's fp32 sums, as in the generator. Only the backward pass reads a copy in the weights' width.
Where it can, one kernel multiplies and takes the softmax's sums, and writes only that copy.
Unless there is room for all, the forward pass stores only those of the chunk that it ends with, and the backward pass
projects the others again. A frozen head spares that: its forward pass keeps each logprob's gradient by the hidden
state. Under tensor parallelism a rank holds a slice of the vocabulary, and the ranks exchange only per-token numbers.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from spmd_rl.batch import Sampling
from spmd_rl.kernels import head_product, softmax
from spmd_rl.kernels.plain import add_product, added_to_buffer, fp32_product
from spmd_rl.kernels.softmax import EXCLUDED, FARTHEST, Projected, StoredLogits
from spmd_rl.trainer.masks import MaskTable

type _AutogradContext = Any  # torch's `FunctionCtx`, whose attributes are whatever the forward pass sets

_LOWEST_FLOOR = EXCLUDED / 2
_FORBIDDEN = EXCLUDED * 0.75  # a masked logit: below any floor, yet likelier than the padding, which no model has
_BITS_IN_A_PASS = 4  # of a cut, that one pass over the logits finds
_FUSED_CHUNKS = 3  # without fp32 logits, a chunk has room for this many times the tokens


@dataclass(frozen=True)
class Head:
    """This rank's rows of the output projection."""

    weight: Tensor  # [rows, hidden]
    vocab_size: int  # of the whole model; rows past it are padding
    chunk_tokens: int
    group: dist.ProcessGroup | None = None  # the ranks that hold the other rows
    grad_buffer: Tensor | None = None  # fp32; if given, the weight's gradient is added here and not returned
    keeps_logits: bool = False  # of all chunks, for the backward pass
    masks: MaskTable | None = None  # of the tokens whose hidden states it is given
    soft_cap: float | None = None  # of the logits. Its slope needs them in fp32, so the backward pass projects anew

    @property
    def first_id(self) -> int:
        """The token id of this rank's first row."""
        if self.group is None:
            return 0
        return self.group.rank() * len(self.weight)

    @property
    def real_rows(self) -> int:
        """How many of this rank's rows are no padding."""
        return min(max(self.vocab_size - self.first_id, 0), len(self.weight))

    def chunks(self, hidden: Tensor) -> list[slice]:
        return [slice(start, start + self.chunk_tokens) for start in range(0, len(hidden), self.chunk_tokens)]

    def logits(self, hidden: Tensor, chunk: slice) -> Tensor:
        """Return this rank's fp32 logits [tokens, rows] of a chunk, with the masked ones and the padding excluded."""
        logits = fp32_product(hidden[chunk], self.weight.T)
        if self.soft_cap:
            logits.div_(self.soft_cap).tanh_().mul_(self.soft_cap)
        if self.masks is not None:
            self.masks.select(chunk).fill_forbidden(logits, _FORBIDDEN)
        logits[:, self.real_rows :].fill_(EXCLUDED)
        return logits

    def all_reduce(self, values: Tensor, op: "dist.ReduceOp.RedOpType" = dist.ReduceOp.SUM) -> Tensor:
        """Collective. Reduce the values over the group, in place, and return them."""
        if self.group is not None and self.group.size() > 1:
            dist.all_reduce(values, op, self.group)
        return values

    def all_gather(self, columns: Tensor) -> Tensor:
        """Collective. Return all ranks' columns side by side."""
        if self.group is None or self.group.size() == 1:
            return columns
        parts = [torch.empty_like(columns) for _ in range(self.group.size())]
        dist.all_gather(parts, columns, self.group)
        return torch.cat(parts, 1)


def token_logprobs(hidden: Tensor, head: Head, ids: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Return the fp32 logprobs of `ids` [tokens, k] and the entropy [tokens], given `hidden` [tokens, hidden].

    Collective over the head's group. Column 0 of `ids` is the token that was sampled. It always counts
    as kept by top-k and top-p, since the generator's cut may have fallen a rounding error away from ours.
    """
    return _TokenLogprobs.apply(hidden, head.weight, head, ids, sampling)


@torch.no_grad()
def likeliest_ids(hidden: Tensor, head: Head, count: int) -> Tensor:
    """Return each token's `count` ids with the highest logits, [tokens, count]. Collective over the head's group."""
    local_count = min(count, len(head.weight))
    values = hidden.new_empty(len(hidden), local_count, dtype=torch.float32)
    ids = hidden.new_empty(len(hidden), local_count, dtype=torch.int64)
    for chunk in head.chunks(hidden):
        values[chunk], ids[chunk] = head.logits(hidden, chunk).topk(local_count)
    values = head.all_gather(values)
    ids = head.all_gather(ids + head.first_id)
    order = values.sort(dim=1, descending=True, stable=True).indices
    return ids.gather(1, order[:, :count])


class _GradientInputs(NamedTuple):
    """What the logits' gradient needs for each token, in the order of the kernel's arguments. All are [tokens]."""

    floor: Tensor  # the lowest logit that top-k and top-p keep
    sampled: Tensor  # the sampled token's column, which may lie on another rank
    log_normalizer: Tensor
    entropy: Tensor
    d_sampled: Tensor  # the gradient of the sampled token's logprob
    d_all: Tensor  # the sum of the gradients of all logprobs that were asked for
    d_entropy: Tensor

    def select(self, chunk: slice) -> "_GradientInputs":
        return _GradientInputs(*(values[chunk] for values in self))


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _AutogradContext, hidden: Tensor, weight: Tensor, head: Head, ids: Tensor, sampling: Sampling
    ) -> tuple[Tensor, Tensor]:
        """`weight` is the head's. It is an argument only so that autograd knows of it."""
        columns = ids - head.first_id
        scale = 1 / sampling.temperature
        is_fused = _can_fuse(hidden, head, ids, sampling)
        if is_fused:
            head = replace(head, chunk_tokens=_FUSED_CHUNKS * head.chunk_tokens)
        floor = hidden.new_full((len(hidden),), _LOWEST_FLOOR, dtype=torch.float32)
        log_normalizer = torch.empty_like(floor)
        entropy = torch.empty_like(floor)
        logits_at_ids = hidden.new_empty(ids.shape, dtype=torch.float32)

        prepares_backward = ctx.needs_input_grad[0] and not head.soft_cap
        slopes = None  # [tokens, hidden] each logprob's gradient by its hidden state
        if prepares_backward and not head.weight.requires_grad and ids.shape[1] == 1:
            slopes = torch.empty_like(hidden)

        ctx.kept_logits = []
        for chunk in reversed(head.chunks(hidden)):  # so that it ends where the backward pass begins
            is_kept = prepares_backward and slopes is None and (head.keeps_logits or chunk.start == 0)
            if is_fused:
                projected = _project_fused(hidden[chunk], head, columns[chunk], scale, is_kept or slopes is not None)
            else:
                logits = head.logits(hidden, chunk)
                floor[chunk] = _lowest_kept_logit(logits, head, sampling)
                projected = _summarize(logits, hidden.dtype, floor[chunk], columns[chunk], scale, is_kept)
                del logits
            if is_kept:
                ctx.kept_logits.append(projected.logits)
            log_normalizer[chunk], entropy[chunk] = _combine_over_ranks(head, projected)
            logits_at_ids[chunk] = projected.at_ids
            if slopes is not None:
                one = torch.ones_like(floor)
                zero = torch.zeros_like(floor)
                inputs = _GradientInputs(floor, columns[:, 0], log_normalizer, entropy, one, one, zero).select(chunk)
                torch.mm(_logit_gradient(projected.logits, hidden.dtype, scale, inputs), head.weight, out=slopes[chunk])
            del projected  # or its logits would live beside the next chunk's

        ctx.head = head
        ctx.is_fused = is_fused
        ctx.scale = scale
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, columns, floor, log_normalizer, entropy, slopes)
        return head.all_reduce(logits_at_ids) - log_normalizer[:, None], entropy

    @staticmethod
    def backward(
        ctx: _AutogradContext, d_logprobs: Tensor | None, d_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, columns, floor, log_normalizer, entropy, slopes = ctx.saved_tensors
        head: Head = ctx.head
        if d_logprobs is None:
            d_logprobs = entropy.new_zeros(columns.shape)
        if slopes is not None and d_entropy is None:
            d_hidden = torch.mul(slopes, d_logprobs, out=torch.empty_like(slopes))
            return head.all_reduce(d_hidden), None, None, None, None
        if d_entropy is None:
            d_entropy = torch.zeros_like(entropy)

        d_hidden = torch.empty_like(hidden)
        d_weight = head.grad_buffer
        if d_weight is None and head.weight.requires_grad:
            d_weight = torch.zeros_like(head.weight, dtype=torch.float32)
        inputs = _GradientInputs(
            floor, columns[:, 0], log_normalizer, entropy, d_logprobs[:, 0], d_logprobs.sum(1), d_entropy
        )
        for chunk in head.chunks(hidden):
            if ctx.kept_logits:
                logits = ctx.kept_logits.pop()
            elif ctx.is_fused:
                logits = _project_fused(hidden[chunk], head, columns[chunk], ctx.scale, stores=True).logits
            else:
                logits = head.logits(hidden, chunk)
            cap_slopes = _cap_slopes(logits, head.soft_cap, hidden.dtype) if head.soft_cap else None
            d_logits = _logit_gradient(logits, hidden.dtype, ctx.scale, inputs.select(chunk))
            if columns.shape[1] > 1:
                index, is_local = _clamp_to_rank(columns[chunk, 1:], d_logits)
                d_logits.scatter_add_(1, index, (d_logprobs[chunk, 1:] * ctx.scale * is_local).to(d_logits.dtype))
                if head.masks is not None:  # a further id may be masked, and then its logit is a constant
                    head.masks.select(chunk).fill_forbidden(d_logits, 0)
            if cap_slopes is not None:
                d_logits *= cap_slopes
            torch.mm(d_logits, head.weight, out=d_hidden[chunk])
            if d_weight is not None:
                add_product(d_weight, d_logits.T, hidden[chunk])
            del logits, d_logits, cap_slopes  # or they would live beside the next chunk's

        head.all_reduce(d_hidden)
        if head.grad_buffer is not None:
            d_weight = added_to_buffer(head.weight)
        elif d_weight is not None:
            d_weight = d_weight.to(head.weight.dtype)
        return d_hidden, d_weight, None, None, None


def _cap_slopes(capped: Tensor, cap: float, dtype: torch.dtype) -> Tensor:
    """Return 1 - tanh^2 for each logit, rounded once. An excluded one gets 0."""
    slopes = torch.empty_like(capped, dtype=dtype)
    return torch.addcmul(capped.new_ones(()), capped, capped, value=-(cap**-2), out=slopes).clamp_(min=0)


def _can_fuse(hidden: Tensor, head: Head, ids: Tensor, sampling: Sampling) -> bool:
    """Masks, top-k, top-p and further ids all need to read whole rows of logits."""
    if head.masks is not None or sampling.top_p < 1 or 0 < sampling.top_k < head.vocab_size or ids.shape[1] > 1:
        return False
    return not head.soft_cap and head_product.is_usable(hidden, head.weight)


def _project_fused(hidden: Tensor, head: Head, columns: Tensor, scale: float, stores: bool) -> Projected:
    return head_product.project(hidden, head.weight, head.real_rows, _aligned_copy(columns[:, 0]), scale, stores)


def _summarize(
    logits: Tensor, dtype: torch.dtype, floor: Tensor, columns: Tensor, scale: float, stores: bool
) -> Projected:
    """If it `stores`, the result has a copy of the logits in the width of `dtype`, and otherwise they themselves."""
    stored = StoredLogits.empty(logits, dtype) if stores else None
    peak, mass, moment = _softmax_statistics(logits, _aligned_copy(floor), _aligned_copy(columns[:, 0]), scale, stored)
    index, is_local = _clamp_to_rank(columns, logits)
    return Projected(peak, mass, moment, logits.gather(1, index) * scale * is_local, stored or logits)


def _aligned_copy(values: Tensor) -> Tensor:
    """Copy values for a kernel, which takes no strides and is compiled anew for an address that is not aligned."""
    return values.clone(memory_format=torch.contiguous_format)


def _combine_over_ranks(head: Head, projected: Projected) -> tuple[Tensor, Tensor]:
    """Collective. Return the log of the softmax's normalizer, and the entropy, from each rank's statistics."""
    peak, mass, moment, *_ = projected
    common_peak = head.all_reduce(peak.clone(), dist.ReduceOp.MAX)
    shift = peak - common_peak  # every rank's sums move to the common peak before they add up
    mass, moment = head.all_reduce(torch.stack([mass, moment + mass * shift]) * shift.exp())
    return common_peak + mass.log(), mass.log() - moment / mass


def _clamp_to_rank(columns: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return indices that are safe to use on `logits`, and whether each column really lies on this rank."""
    index = columns.clamp(0, logits.shape[1] - 1)
    return index, index == columns


def _is_sampled(logits: Tensor, sampled: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == sampled[:, None]


def _scale_and_filter(logits: Tensor, floor: Tensor, sampled: Tensor, scale: float) -> Tensor:
    """Return the scaled logits, with those below the floor excluded."""
    is_excluded = (logits < floor[:, None]) & ~_is_sampled(logits, sampled)
    return torch.where(is_excluded, EXCLUDED, logits * scale)


def _softmax_statistics(
    logits: Tensor, floor: Tensor, sampled: Tensor, scale: float, stored: StoredLogits | None
) -> tuple[Tensor, ...]:
    """By row of scaled logits z: peak = max z, mass = sum exp(z - peak), moment = sum (z - peak) exp(z - peak)."""
    if logits.is_cuda:
        return softmax.statistics(logits, floor, sampled, scale, stored)
    scaled = _scale_and_filter(logits, floor, sampled, scale)
    peak = scaled.amax(1)
    shifted = scaled - peak[:, None]
    if stored is not None:  # here all parts of a row have one peak
        stored.distances.copy_(shifted.clamp(min=FARTHEST))
        stored.peaks.copy_(peak[:, None])
    weights = shifted.exp()
    return peak, weights.sum(1), (weights * shifted).sum(1)


def _logit_gradient(
    logits: Tensor | StoredLogits | None, dtype: torch.dtype, scale: float, inputs: _GradientInputs
) -> Tensor:
    """Return the gradient of the logits, in `dtype`. On a GPU it may overwrite them."""
    assert logits is not None
    inputs = _GradientInputs(*(_aligned_copy(values) for values in inputs))
    if inputs.floor.is_cuda:
        return softmax.gradient(logits, dtype, scale, *inputs)
    if isinstance(logits, StoredLogits):
        parts = torch.arange(logits.distances.shape[1]) // logits.span
        scaled = logits.distances.clamp(min=FARTHEST) + logits.peaks[:, parts]
    else:
        scaled = _scale_and_filter(logits, inputs.floor, inputs.sampled, scale)
    logprobs = scaled - inputs.log_normalizer[:, None]
    pull = inputs.d_all[:, None] + inputs.d_entropy[:, None] * (logprobs + inputs.entropy[:, None])
    push = _is_sampled(scaled, inputs.sampled) * inputs.d_sampled[:, None]
    return ((push - logprobs.exp() * pull) * scale).to(dtype)


def _lowest_kept_logit(logits: Tensor, head: Head, sampling: Sampling) -> Tensor:
    """Collective. For each token, find the smallest logit that top-k and then top-p keep."""
    floor = torch.full((len(logits),), _LOWEST_FLOOR, device=logits.device)
    if 0 < sampling.top_k < head.vocab_size:

        def counts_from(cuts: Tensor) -> Tensor:
            return head.all_reduce(_masses_from(logits, cuts, floor, scale=0.0))  # so each logit weighs 1

        floor = _find_highest_cut(lambda cuts: counts_from(cuts) >= sampling.top_k, logits)
        if head.masks is not None:  # which may allow fewer than k
            floor = floor.clamp(min=_LOWEST_FLOOR)
    if sampling.top_p < 1:
        peak = head.all_reduce(logits.amax(1), dist.ReduceOp.MAX)

        def masses_from(cuts: Tensor) -> Tensor:
            return head.all_reduce(_masses_from(logits, cuts, peak, 1 / sampling.temperature))

        needed = sampling.top_p * masses_from(floor[:, None].repeat(1, 2**_BITS_IN_A_PASS))
        floor = _find_highest_cut(lambda cuts: masses_from(cuts) >= needed, logits)
    return floor


def _masses_from(logits: Tensor, cuts: Tensor, peak: Tensor, scale: float) -> Tensor:
    """For each of a row's `cuts`, sum exp((logit - peak) * scale) over the logits from that cut on."""
    if logits.is_cuda:
        return softmax.masses_from(logits, cuts, peak, scale)
    weights = ((logits - peak[:, None]) * scale).exp()
    return torch.stack([weights.where(logits >= cut[:, None], 0).sum(1) for cut in cuts.T], 1)


def _find_highest_cut(keep_enough: Callable[[Tensor], Tensor], logits: Tensor) -> Tensor:
    """Find each row's highest cut that still keeps enough, by a search over the fp32 values, a digit at a time.

    It is exact, and unlike a sort it needs neither the other ranks' logits nor a copy of ours.
    """
    digits = torch.arange(2**_BITS_IN_A_PASS, device=logits.device)
    ordinal = torch.zeros(len(logits), dtype=torch.int64, device=logits.device)
    for bit in reversed(range(0, 32, _BITS_IN_A_PASS)):
        is_enough = keep_enough(_nth_float(ordinal[:, None] + digits * 2**bit))
        ordinal += is_enough[:, 1:].sum(1) * 2**bit
    return _nth_float(ordinal)


def _nth_float(ordinal: Tensor) -> Tensor:
    """Return the fp32 numbers at these positions among all 2**32 of them in ascending order."""
    return torch.where(ordinal >= 2**31, ordinal - 2**31, -1 - ordinal).int().view(torch.float32).clone()
