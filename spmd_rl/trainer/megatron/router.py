"""Megatron's router, which compares its choices with the generator's, and may follow those."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from spmd_rl.trainer.megatron.attention import Layout


class Router(TopKRouter):
    """The weights of the chosen experts are always its own, and have their gradients."""

    def __init__(self, *args: Any, has_bias: bool, replays: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._replays = replays
        if has_bias:
            self.bias = torch.nn.Parameter(torch.zeros(len(self.weight), dtype=self.weight.dtype))
            self.bias.sequence_parallel = self.config.sequence_parallel  # type: ignore[attr-defined]

    def routing(self, logits: Tensor, *args: Any, packed_seq_params: Layout, **kwargs: Any) -> Any:
        if packed_seq_params.routes is not None:
            self.router_replay = SimpleNamespace(get_replay_topk=functools.partial(self._choose, packed_seq_params))
        try:
            return super().routing(logits, *args, packed_seq_params=packed_seq_params, **kwargs)
        finally:
            self.router_replay = None  # type: ignore[assignment]

    def _choose(
        self, layout: Layout, scores: Tensor, count: int, groups: Any, chosen_groups: Any, usual: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        assert layout.routes is not None
        given = layout.routes[:, self.layer_number - 1].chunk(len(layout.routes) // len(scores))
        given, (_, own) = given[self.tp_group.rank() % len(given)].long(), usual(scores, count, groups, chosen_groups)
        is_known = given >= 0
        differing = is_known & (given[:, :, None] != own[:, None]).all(2)
        layout.differences[self.layer_number] = torch.stack([differing.sum(), is_known.sum()])
        chosen = torch.where(is_known, given, own) if self._replays else own
        return scores.gather(1, chosen), chosen
