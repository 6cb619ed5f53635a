"""A rank's experts of one MoE layer, as two stacked weights and two grouped products."""

from collections.abc import Callable

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor
from torch.nn import functional

from spmd_rl.kernels.plain import clamped_swiglu, fused
from spmd_rl.model.architecture import Architecture


class StackedLinear(torch.nn.Module):
    """One projection of all local experts. Its weight is [experts, out, in], which is how vLLM keeps it too."""

    def __init__(
        self,
        config: TransformerConfig,
        groups: ProcessGroupCollection,
        shape: tuple[int, int, int],
        split_dim: int,
        initialize: Callable[..., object],
    ) -> None:
        super().__init__()
        self.config = config  # Bridge's mappings ask for it
        device = torch.device("cpu") if config.use_cpu_initialization else torch.cuda.current_device()
        self.weight = torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))
        if config.perform_initialization:  # differently on the ranks that hold other experts, or other parts of them
            seed = int(torch.randint(2**31, ())) + groups.tp_ep.rank()
            generator = torch.Generator(self.weight.device).manual_seed(seed)
            initialize(self.weight, generator=generator)
        set_tensor_model_parallel_attributes(self.weight, True, split_dim, 1)
        self.weight.allreduce = groups.ep.size() == 1  # type: ignore[attr-defined]  # if not, only among its holders
        self.bias: torch.nn.Parameter | None = None

    def add_bias(self, is_split: bool) -> None:
        """A bias that tensor parallelism does not split gets a part of its gradient on each rank."""
        self.bias = torch.nn.Parameter(self.weight.new_zeros(self.weight.shape[:2]))
        vars(self.bias).update(
            allreduce=self.weight.allreduce,  # type: ignore[attr-defined]
            tensor_model_parallel=is_split,
            sum_gradients_across_tp_domain=not is_split,
        )

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        return grouped_product(rows, self.weight, ends)


def grouped_product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's `rows`, which end at its entry in `ends`, by its matrix."""
    if not len(rows):  # the kernel takes no empty input, but the weight must still get its gradient
        return rows @ weight[0].T
    return functional.grouped_mm(rows, weight.transpose(1, 2), offs=ends)


class GroupedExperts(torch.nn.Module):
    """Takes the place of Megatron's experts, which without Transformer Engine are a Python loop over modules."""

    def __init__(
        self,
        count: int,
        config: TransformerConfig,
        model: Architecture,
        pg_collection: ProcessGroupCollection,
        **_: object,
    ) -> None:
        super().__init__()
        self._tp = pg_collection.expt_tp.size()
        self._activation = _ACTIVATIONS[model.activation]
        # vLLM weighs the experts' outputs. Weighing fc2's inputs is cheaper, and the same unless those are quantized.
        self.weighs_outputs = False

        hidden = config.hidden_size
        width = config.moe_ffn_hidden_size // self._tp
        rows = 2 * width if model.is_gated else width
        self.linear_fc1 = StackedLinear(config, pg_collection, (count, rows, hidden), 1, config.init_method)
        self.linear_fc2 = StackedLinear(
            config, pg_collection, (count, hidden, width), 2, config.output_layer_init_method
        )
        if model.has_moe_biases:
            self.linear_fc1.add_bias(is_split=True)
            self.linear_fc2.add_bias(is_split=self._tp == 1)

    def forward(self, rows: Tensor, counts: Tensor, probabilities: Tensor) -> tuple[Tensor, None]:
        """`rows` [tokens, hidden] are sorted by expert, and `counts` is on the host."""
        ends = counts.cumsum(0, dtype=torch.int32).to(rows.device, non_blocking=True)
        mixed = self.linear_fc1(rows, ends)
        if self.linear_fc1.bias is not None:
            experts = torch.bucketize(torch.arange(len(rows), device=rows.device), ends, right=True)  # of each row
            mixed = _add_bias(mixed, experts, self.linear_fc1.bias, 1)
        elif not self.weighs_outputs:
            return self.linear_fc2(self._activation(mixed, probabilities), ends), None
        output = self.linear_fc2(self._activation(mixed, torch.ones_like(probabilities)), ends)
        if self.linear_fc2.bias is not None:  # the ranks' outputs will be summed
            output = _add_bias(output, experts, self.linear_fc2.bias, 1 / self._tp)
        return (output * probabilities[:, None]).to(output.dtype), None


@fused
def _add_bias(rows: Tensor, experts: Tensor, bias: Tensor, share: float) -> Tensor:
    return (rows + bias.float()[experts] * share).to(rows.dtype)


@fused
def _weighted_clamped_swiglu(mixed: Tensor, probabilities: Tensor) -> Tensor:
    return (clamped_swiglu(mixed.float()) * probabilities[:, None]).to(mixed.dtype)


@fused
def _weighted_squared_relu(mixed: Tensor, probabilities: Tensor) -> Tensor:
    return (mixed.float().relu().square() * probabilities[:, None]).to(mixed.dtype)


@fused
def _weighted_swiglu(mixed: Tensor, probabilities: Tensor) -> Tensor:
    gate, up = mixed.float().chunk(2, -1)
    return (functional.silu(gate) * up * probabilities[:, None]).to(mixed.dtype)


@fused
def _weighted_geglu(mixed: Tensor, probabilities: Tensor) -> Tensor:
    gate, up = mixed.float().chunk(2, -1)
    return (functional.gelu(gate, approximate="tanh") * up * probabilities[:, None]).to(mixed.dtype)


_ACTIVATIONS = {
    "swiglu": _weighted_swiglu,
    "geglu": _weighted_geglu,
    "clamped_swiglu": _weighted_clamped_swiglu,
    "relu2": _weighted_squared_relu,
}
