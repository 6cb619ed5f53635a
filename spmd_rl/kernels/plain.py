"""Building blocks that are plain torch on a CPU and fused on a GPU."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

type AutogradContext = Any  # the `ctx` of a `torch.autograd.Function`, which takes any attribute

# The compiler chooses this fusion by the number of tokens, and would compile again each time that crosses a threshold.
_FOR_ALL_LENGTHS: dict[str, str | int | bool | Callable[..., object]] = {"triton.mix_order_reduction": False}


def fused[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile `function` when its first argument is on a GPU.

    The first dimension of every tensor but a parameter counts tokens. It alone is left symbolic,
    so that another length costs no new compilation and the other sizes stay constants in the kernels.
    """
    compiled = functools.cache(lambda: torch.compile(function, fullgraph=True, options=_FOR_ALL_LENGTHS))

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        tensors = [arg for arg in args if isinstance(arg, Tensor) and not isinstance(arg, torch.nn.Parameter)]
        if not tensors[0].is_cuda or len(tensors[0]) < 2:  # the compiler treats a length of 1 as a new program
            return function(*args, **kwargs)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled()(*args, **kwargs)

    return call


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, scale: float, sinks: Tensor | None
) -> Tensor:
    """Attend over [sequences, heads, tokens, size], causally if no mask is given. A sink is a key with no value."""
    mask = visible
    if sinks is not None:
        assert visible is not None
        key_logits = torch.where(visible, 0, -torch.inf).to(query.dtype).expand(*query.shape[:3], -1)
        sink_logits = sinks.to(query.dtype)[:, None, None].expand(*query.shape[:3], 1)
        mask = torch.cat([key_logits, sink_logits], 3)
        key = functional.pad(key, (0, 0, 0, 1))
        value = functional.pad(value, (0, 0, 0, 1))
    return functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )


def reorder(values: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """Return `values[order]`, for a permutation whose inverse is known.

    The backward pass is then one more lookup. torch's own would add each row to zeros, atomically.
    """
    return _Reorder.apply(values, order, inverse)


class _Reorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, values: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return values.index_select(0, order)

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.inverse), None, None


def clamped_swiglu(mixed: Tensor) -> Tensor:
    """Apply gpt-oss's activation, whose two halves alternate."""
    gate = mixed[..., ::2].clamp(max=7)
    up = mixed[..., 1::2].clamp(-7, 7)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


def fp32_product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` in fp32, as it was summed: it is never rounded to the factors' type."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Compute `total += left @ right` for an fp32 `total`, without rounding the product to the factors' type."""
    if total.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))


def added_to_buffer(weight: Tensor) -> Tensor:
    """Return the gradient for a weight whose real one has been added to its fp32 buffer: zeros that take no memory.

    They tell the weight's hooks that its gradient is ready. Megatron's then adds nothing, where it finds this mark.
    """
    weight.grad_added_to_main_grad = True  # type: ignore[attr-defined]
    return torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)


def adapted_product(inputs: Tensor, weight: Tensor, inner: Tensor, second: Tensor, scale: float) -> Tensor:
    """Compute `inputs @ weight + scale * inner @ second`, whose last term may be far below the first's rounding.

    So the large product adds into the small one. Once rounded by itself, it would not move for less than half a step.
    """
    return (inner @ second).addmm_(inputs, weight, beta=scale)


class LowRank(NamedTuple):
    """What an adapter adds to a weight: `scale * B A`. For experts, both are stacked as their weight is.

    A decode step's product with A is too narrow to fill a GPU. So it may be cut into runs of the inputs' columns, which
    are computed side by side, and which a repeated B adds up.
    """

    first: Tensor  # A: [width, columns]
    second: Tensor  # B, once for each run: [rows, runs x width]
    scale: float

    @property
    def runs(self) -> int:
        return self.second.shape[-1] // self.first.shape[-2]


def adapted_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, low_rank: LowRank) -> Tensor:
    """Compute `inputs @ (weight + scale * B A).T + bias` with torch's products."""
    inner = _product_in_runs(inputs, low_rank.first, low_rank.runs)
    output = adapted_product(inputs, weight.T, inner, low_rank.second.T, low_rank.scale)
    if bias is not None:
        output.add_(bias)
    return output


def _product_in_runs(inputs: Tensor, first: Tensor, runs: int) -> Tensor:
    if runs == 1:
        return inputs @ first.T
    inner = inputs.new_empty(len(inputs), runs, len(first))
    left = inputs.unflatten(1, (runs, -1)).transpose(0, 1)  # [runs, tokens, a run's columns]
    right = first.unflatten(1, (runs, -1)).permute(1, 2, 0)  # [runs, a run's columns, width]
    torch.bmm(left, right, out=inner.transpose(0, 1))
    return inner.flatten(1)
