"""A projection that tensor parallelism does not split."""

import torch
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor
from torch.nn import functional


class WholeLinear(torch.nn.Module):
    """Every TP rank has the complete weight, and applies it to its own part of the sequence."""

    def __init__(self, config: TransformerConfig, columns: int, rows: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(rows, columns, dtype=config.params_dtype))
        if config.perform_initialization:
            config.init_method(self.weight)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]  # sums its gradient
        self.weight.allreduce = True  # type: ignore[attr-defined]  # among all DP ranks, unlike an expert's

    def forward(self, inputs: Tensor) -> tuple[Tensor, None]:
        """Return the output and no bias, as Megatron's projections do."""
        return functional.linear(inputs, self.weight), None
