"""Finds out what an int8 cache would add to the mismatch of this model on this run's prompts, before there is a cache.

Any change to a pass in 16 bits, however small, makes all later roundings fall differently. That is the mismatch which
the run has anyway. So the trial compares two changes: one as small as that, and the rounding to int8.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING
from unittest import mock

import torch
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention.attention import Attention

from spmd_rl.generator.attention import attention_layers
from spmd_rl.kernels.cache import as_from_int8
from spmd_rl.kernels.plain import masked_attention

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

MOST_GROWTH = 1.5  # of the mismatch's excess over 1
_COMPARED_TOKENS = 128  # at one time, each with logits for the whole vocabulary

type Rounding = Callable[[Tensor], Tensor]  # of heads, [..., size]


@dataclass(frozen=True)
class Trial:
    """The expected mismatch of a token that is sampled at the trial's positions, with each type of cache."""

    tokens: int
    in_model_type: float
    in_int8: float

    @property
    def costs_little(self) -> bool:
        return self.in_int8 - 1 <= MOST_GROWTH * (self.in_model_type - 1)

    def describe(self) -> str:
        return (
            f"on {self.tokens} tokens of the prompts, the mismatch is {self.in_int8:.4f} with int8 "
            f"and {self.in_model_type:.4f} without"
        )


@torch.inference_mode()
def try_int8(runner: GPUModelRunner, tokens: Sequence[int]) -> Trial:
    """Run the model over these tokens as one text. Collective over the ranks that share the model or its experts."""
    model = runner.get_model()
    ids = torch.tensor(tokens[: runner.max_num_tokens], device=runner.device)
    positions = torch.arange(len(ids), device=ids.device)
    outputs = []
    for cached, weighted in (_keep, _keep), (_keep, _round_again), (as_from_int8, _keep):
        with _attending_plainly(model, cached, weighted), set_forward_context(None, runner.vllm_config, len(ids)):
            outputs.append(model(ids, positions))

    errors = torch.zeros(2, device=ids.device)
    for parts in zip(*(output.split(_COMPARED_TOKENS) for output in outputs), strict=True):
        exact, *changed = (model.compute_logits(part).float().log_softmax(1) for part in parts)
        errors += torch.stack([(logprobs + (logprobs - exact).abs()).exp().sum() for logprobs in changed])
    return Trial(len(ids), *(errors / len(ids)).tolist())


def round_as_int8(vllm_model: torch.nn.Module) -> None:
    """Give a cache of the model's type the keys and values that one of int8 would hold. A CPU has no other way."""

    def round_inputs(layer: Attention, heads: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        query, *others = heads
        return query, *(as_from_int8(each.reshape(len(each), -1, layer.head_size)) for each in others)

    for layer in attention_layers(vllm_model):
        layer.register_forward_pre_hook(round_inputs)


def _keep(heads: Tensor) -> Tensor:
    return heads


def _round_again(heads: Tensor) -> Tensor:
    """Add an error as large as that of the heads' own type. Two kernels for the same attention differ by that much."""
    return (heads * 1.3).float() / 1.3


@contextlib.contextmanager
def _attending_plainly(model: torch.nn.Module, cached: Rounding, weighted: Rounding) -> Iterator[None]:
    """Do without a cache. `cached` rounds the keys and values, and `weighted` the results."""
    with contextlib.ExitStack() as stack:
        for layer in attention_layers(model):
            attend = functools.partial(_attend, layer, cached, weighted)
            stack.enter_context(mock.patch.object(layer, "forward", attend))
        yield


def _attend(
    layer: Attention, cached: Rounding, weighted: Rounding, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    count = len(query)
    keys, values = cached(torch.stack([key, value]).view(2, count, -1, layer.head_size)).float()
    queries = query.reshape(count, -1, layer.head_size).float()
    is_visible = torch.ones(count, count, dtype=torch.bool, device=query.device).tril()
    is_visible = is_visible.triu(1 - (layer.sliding_window or count))
    queries, keys, values = (heads.transpose(0, 1)[None] for heads in (queries, keys, values))
    sinks = layer.impl.sinks if layer.has_sink else None
    attended = masked_attention(queries, keys, values, is_visible, layer.impl.scale, sinks)
    results = attended[0].transpose(0, 1).to(query.dtype)
    return weighted(results).flatten(1).to(query.dtype)
