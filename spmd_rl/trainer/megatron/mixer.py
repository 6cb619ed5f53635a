"""What recurrent layers have in common. In a packed row, a sequence's tail goes on from its shared prefix's state."""

import math
from typing import Any

import numpy as np
import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, set_tensor_model_parallel_attributes
from torch import Tensor
from torch.nn import functional

from spmd_rl.batch import Ints
from spmd_rl.kernels.plain import fused
from spmd_rl.losses.base import sent
from spmd_rl.trainer.megatron.attention import Layout
from spmd_rl.trainer.microbatch import MicroBatch

_FIRST_STEPS = 1e-3, 1e-1  # the range of the time steps of random weights


class Recurrence:
    """The order of a micro-batch's tokens."""

    def __init__(self, host: MicroBatch, device: torch.device) -> None:
        self.host, self._device = host, device
        (starts, ends), prefixes = (host.query_bounds[:-1], host.query_bounds[1:]), host.prefixes
        segments, previous = np.repeat(np.arange(len(starts)), ends - starts), np.arange(ends[-1]) - 1
        previous[starts] = np.where(prefixes < 0, -1, ends[prefixes] - 1)
        self.previous = self.send(previous)  # [tokens] the one before each in its sequence, or -1
        self.segments, self.firsts = self.send(segments).int(), self.send(starts[segments])  # [tokens] of each
        last = {prefix: at for at, prefix in enumerate(prefixes) if prefix >= 0}
        # Where each prefix starts, and where its tails start and end.
        self.bundles = [(int(starts[prefix]), int(ends[prefix]), int(ends[at])) for prefix, at in last.items()]

    def send(self, values: Ints) -> Tensor:
        return sent(torch.from_numpy(values), self._device)


class Mixer(torch.nn.Module):
    """It stands where a layer's attention does. A rank holds whole groups of heads, in vLLM's order."""

    def __init__(self, config: Any, group: Any) -> None:
        super().__init__()
        self.config, self._group = config, group
        self._linear = {"config": config, "bias": False, "skip_bias_add": True, "tp_group": group}

    def forward(self, hidden_states: Tensor, *_: Any, packed_seq_params: Layout, **__: Any) -> Any:
        layout = packed_seq_params
        layout.recurrence = layout.recurrence or Recurrence(layout.host, hidden_states.device)
        return self.out_proj(self.mix(hidden_states, layout.recurrence).unsqueeze(1))  # type: ignore[operator]

    def mix(self, hidden_states: Tensor, row: Recurrence) -> Tensor:
        """All before the output projection."""
        raise NotImplementedError

    def projection(self, rows: int) -> Any:
        return ColumnParallelLinear(self.config.hidden_size, rows, init_method=self.config.init_method, **self._linear)

    def output_projection(self, width: int) -> Any:
        hidden, draw = self.config.hidden_size, self.config.output_layer_init_method
        return RowParallelLinear(width, hidden, init_method=draw, input_is_parallel=True, **self._linear)

    def own(self, whole: Tensor) -> torch.nn.Parameter:
        """This rank's rows."""
        rows = whole.chunk(self._group.size())[self._group.rank()]
        parameter = torch.nn.Parameter(rows.to(self.config.params_dtype, copy=True))
        set_tensor_model_parallel_attributes(parameter, True, 0, 1)
        return parameter

    @staticmethod
    def random_steps(heads: int) -> Tensor:
        """Before their softplus."""
        return torch.empty(heads).uniform_(*map(math.log, _FIRST_STEPS)).exp().expm1().log()


@fused
def convolved(mixed: Tensor, previous: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Causal, channel by channel, and never reaching back before a sequence's start."""
    values, taps, earlier = mixed.float(), weight[:, 0].float(), previous
    total = values * taps[:, -1] + (0 if bias is None else bias.float())
    for lag in range(1, taps.shape[1]):
        total = total + torch.where(earlier[:, None] >= 0, values[earlier], 0) * taps[:, -1 - lag]
        earlier = torch.where(earlier >= 0, previous[earlier], -1)
    return functional.silu(total).to(mixed.dtype)
