"""A rank's experts of one MoE layer, as two stacked weights and two grouped products."""

from typing import Any

import torch
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from torch import Tensor
from torch.nn import functional

from spmd_rl.kernels.plain import clamped_swiglu, fused
from spmd_rl.model.architecture import Architecture


class _Stacked(torch.nn.Module):
    """One projection of all local experts. Its weight is [experts, out, in], which is how vLLM keeps it too."""

    def __init__(self, config: Any, groups: Any, shape: tuple[int, int, int], split_dim: int, draw: Any) -> None:
        super().__init__()
        self.config = config  # Bridge's mappings ask for it
        device = torch.device("cpu") if config.use_cpu_initialization else torch.cuda.current_device()
        self.weight = torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))
        if config.perform_initialization:  # differently on the ranks that hold other experts, or other parts of them
            seed = int(torch.randint(2**31, ())) + groups.tp_ep.rank()
            generator = torch.Generator(self.weight.device).manual_seed(seed)
            draw(self.weight, generator=generator)
        set_tensor_model_parallel_attributes(self.weight, True, split_dim, 1)
        self.weight.allreduce = groups.ep.size() == 1  # type: ignore[attr-defined]  # if not, only among its holders
        self.bias: Any = None

    def add_bias(self, is_split: bool) -> None:
        """One that tensor parallelism does not split gets a part of its gradient on each rank."""
        self.bias = torch.nn.Parameter(self.weight.new_zeros(self.weight.shape[:2]))
        self.bias.allreduce = self.weight.allreduce  # type: ignore[attr-defined]
        self.bias.tensor_model_parallel, self.bias.sum_gradients_across_tp_domain = is_split, not is_split

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        return grouped_product(rows, self.weight, ends)


def grouped_product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    if not len(rows):  # the kernel takes no empty input, but the weight must still get its gradient
        return rows @ weight[0].T
    return functional.grouped_mm(rows, weight.transpose(1, 2), offs=ends)


class GroupedExperts(torch.nn.Module):
    """Takes the place of Megatron's experts, which without Transformer Engine are a Python loop over modules."""

    def __init__(self, count: int, config: Any, model: Architecture, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.moe_ffn_hidden_size // pg_collection.expt_tp.size()
        rows, self._activation = width * (1 + model.is_gated), _ACTIVATIONS[model.activation]
        self.weighs_outputs = False  # as vLLM does; it differs from the cheaper way once fc2's input is quantized
        self.linear_fc1 = _Stacked(config, pg_collection, (count, rows, hidden), 1, config.init_method)
        self.linear_fc2 = _Stacked(config, pg_collection, (count, hidden, width), 2, config.output_layer_init_method)
        self._ranks = pg_collection.expt_tp.size()
        if model.has_further_biases:
            self.linear_fc1.add_bias(is_split=True)
            self.linear_fc2.add_bias(is_split=self._ranks == 1)

    def forward(self, rows: Tensor, counts: Tensor, probabilities: Tensor) -> tuple[Tensor, None]:
        """`rows` [tokens, hidden] are sorted by expert, and `counts` is on the host."""
        ends = counts.cumsum(0, dtype=torch.int32).to(rows.device, non_blocking=True)
        mixed = self.linear_fc1(rows, ends)
        if has_biases := self.linear_fc1.bias is not None:
            owners = torch.bucketize(torch.arange(len(rows), device=rows.device), ends, right=True)
            mixed = _biased(mixed, owners, self.linear_fc1.bias, 1)
        elif not self.weighs_outputs:
            return self.linear_fc2(self._activation(mixed, probabilities), ends), None
        output = self.linear_fc2(self._activation(mixed, torch.ones_like(probabilities)), ends)
        if has_biases:  # the ranks' outputs will be summed
            output = _biased(output, owners, self.linear_fc2.bias, 1 / self._ranks)
        return (output * probabilities[:, None]).to(output.dtype), None


@fused
def _biased(rows: Tensor, owners: Tensor, bias: Tensor, share: float) -> Tensor:
    return (rows + bias.float()[owners] * share).to(rows.dtype)


@fused
def _clamped(mixed: Tensor, probabilities: Tensor) -> Tensor:
    return (clamped_swiglu(mixed.float()) * probabilities[:, None]).to(mixed.dtype)


@fused
def _squared(mixed: Tensor, probabilities: Tensor) -> Tensor:
    return (mixed.float().relu().square() * probabilities[:, None]).to(mixed.dtype)


@fused
def _gated(mixed: Tensor, probabilities: Tensor) -> Tensor:
    gate, up = mixed.float().chunk(2, -1)
    return (functional.silu(gate) * up * probabilities[:, None]).to(mixed.dtype)


_ACTIVATIONS = {"swiglu": _gated, "clamped_swiglu": _clamped, "relu2": _squared}
