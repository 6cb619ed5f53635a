"""What recurrent layers have in common. In a packed row, a sequence's tail goes on from its shared prefix's state."""

import math

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, set_tensor_model_parallel_attributes
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional

from spmd_rl.trainer.megatron.packed_params import PackedParams, Recurrence

# The range of the time steps of random weights
_LEAST_STEP = 1e-3
_GREATEST_STEP = 1e-1


class Mixer(torch.nn.Module):
    """A recurrent block, which stands where attention does. A rank holds complete groups of heads, in vLLM's order."""

    out_proj: RowParallelLinear

    def __init__(self, config: TransformerConfig, group: ProcessGroup) -> None:
        super().__init__()
        self.config = config
        self._group = group
        self._linear_options = {"config": config, "bias": False, "skip_bias_add": True, "tp_group": group}

    def forward(
        self, hidden_states: Tensor, *_: object, packed_seq_params: PackedParams, **__: object
    ) -> tuple[Tensor, Tensor | None]:
        """Collective over the TP ranks."""
        if packed_seq_params.recurrence is None:
            packed_seq_params.recurrence = Recurrence(packed_seq_params.host, hidden_states.device)
        return self.out_proj(self.mix(hidden_states, packed_seq_params.recurrence).unsqueeze(1))

    def mix(self, hidden_states: Tensor, recurrence: Recurrence) -> Tensor:
        """Compute all that comes before the output projection."""
        raise NotImplementedError

    def has_kernels(self, values: Tensor) -> bool:
        """Whether our kernels serve these values. A CPU could only interpret them."""
        return values.is_cuda

    def build_input_projection(self, rows: int) -> ColumnParallelLinear:
        config = self.config
        return ColumnParallelLinear(config.hidden_size, rows, init_method=config.init_method, **self._linear_options)

    def build_output_projection(self, width: int) -> RowParallelLinear:
        return RowParallelLinear(
            width,
            self.config.hidden_size,
            init_method=self.config.output_layer_init_method,
            input_is_parallel=True,
            **self._linear_options,
        )

    def split_parameter(self, complete: Tensor) -> torch.nn.Parameter:
        """Return this rank's rows of `complete`, as a parameter."""
        rows = complete.chunk(self._group.size())[self._group.rank()]
        parameter = torch.nn.Parameter(rows.to(self.config.params_dtype, copy=True))
        set_tensor_model_parallel_attributes(parameter, True, 0, 1)
        return parameter


def draw_time_steps(heads: int) -> Tensor:
    """Return a random time step for each head, as it is before its softplus."""
    steps = torch.empty(heads).uniform_(math.log(_LEAST_STEP), math.log(_GREATEST_STEP)).exp()
    return steps.expm1().log()


def convolve_plainly(mixed: Tensor, previous: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a causal convolution and SiLU to each channel, never reaching back before a sequence's start."""
    values = mixed.float()
    taps = weight[:, 0].float()
    earlier = previous
    total = values * taps[:, -1] + (0 if bias is None else bias.float())
    for lag in range(1, taps.shape[1]):
        total = total + torch.where(earlier[:, None] >= 0, values[earlier], 0) * taps[:, -1 - lag]
        earlier = torch.where(earlier >= 0, previous[earlier], -1)
    return functional.silu(total).to(mixed.dtype)
