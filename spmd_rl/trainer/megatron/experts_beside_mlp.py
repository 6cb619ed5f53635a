"""An MoE block whose MLP and experts each have a norm before and after them, and whose router has a third input."""

from collections.abc import Callable

import torch
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor
from torch.nn import functional

from spmd_rl.trainer.megatron.router import Router


class ExpertsBesideMlp(MoELayer):
    """It is given the residual stream itself. The MLP is what Megatron calls the shared expert."""

    def __init__(self, *args: object, build_norm: Callable[..., torch.nn.Module], **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        sizes = (self.config, self.config.hidden_size, self.config.layernorm_epsilon)
        self.shared_input_norm = build_norm(*sizes)
        self.shared_output_norm = build_norm(*sizes)
        self.routed_input_norm = build_norm(*sizes)
        self.routed_output_norm = build_norm(*sizes)

    def shared_experts_compute(self, stream: Tensor) -> Tensor:
        return self.shared_output_norm(super().shared_experts_compute(self.shared_input_norm(stream)))

    def preprocess(self, stream: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        return super().preprocess(self.routed_input_norm(stream), *args, **kwargs)

    def postprocess(self, routed: Tensor, shared: Tensor) -> Tensor:
        return self.routed_output_norm(super().postprocess(routed, None)) + shared


class ScaledRouter(Router):
    """It normalizes and scales its input, and gives each expert's weight a learned scale."""

    def __init__(self, *args: object, has_bias: bool, replays: bool, **kwargs: object) -> None:
        super().__init__(*args, has_bias=has_bias, replays=replays, **kwargs)
        experts, hidden_size = self.weight.shape
        self.input_scale = self._build_scale(hidden_size)
        self.output_scale = self._build_scale(experts)
        self._root = torch.tensor(hidden_size**-0.5).to(self.weight.dtype).item()  # rounded, as in vLLM

    def _build_scale(self, size: int) -> torch.nn.Parameter:
        scale = torch.nn.Parameter(torch.ones(size, dtype=self.weight.dtype))
        scale.sequence_parallel = self.config.sequence_parallel  # type: ignore[attr-defined]  # sums its gradient
        return scale

    def gating(self, stream: Tensor) -> Tensor:
        normalized = functional.rms_norm(stream, self.input_scale.shape, eps=self.config.layernorm_epsilon)
        return super().gating(normalized * self._root * self.input_scale)

    def forward(self, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        weights, is_chosen = super().forward(*args, **kwargs)  # both are [tokens, experts]
        return weights * self.output_scale, is_chosen
