"""The one product of each of the trainer's projections. An adapter or a quantizer swaps it for its own."""

import functools

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from spmd_rl.trainer.megatron.convert import MegatronModule
from spmd_rl.trainer.megatron.experts import StackedLinear
from spmd_rl.trainer.megatron.whole_linear import WholeLinear


class Product:
    """The plain product, which every projection has until `swap_product`. A subclass overrides both methods."""

    def linear(self, module: torch.nn.Module, inputs: Tensor, **options: object) -> tuple[Tensor, Tensor | None]:
        """Compute one of Megatron's linear layers, with its exchanges among the TP ranks.

        `inputs` are [tokens, 1, width]. Return the output, and a bias that is still to be added.
        """
        return type(module).forward(module, inputs, **options)

    def grouped(self, module: StackedLinear, rows: Tensor, ends: Tensor) -> Tensor:
        """Compute one projection of this rank's experts. The `rows` of each expert end at its entry in `ends`."""
        return StackedLinear.forward(module, rows, ends)


class LocalProduct(Product):
    """A product that computes only this rank's part of a linear layer, between the layer's usual exchanges."""

    def local(self, module: MegatronModule, inputs: Tensor) -> Tensor:
        """Return `inputs` [tokens, width] times this rank's part of the weight, with no bias."""
        raise NotImplementedError

    def linear(self, module: MegatronModule, inputs: Tensor, **_: object) -> tuple[Tensor, Tensor | None]:
        if isinstance(module, WholeLinear):
            return self.local(module, inputs.flatten(0, 1)).unsqueeze(1), None
        group = module.tp_group
        is_output = isinstance(module, tensor_parallel.RowParallelLinear)
        if not is_output and module.sequence_parallel:
            inputs = tensor_parallel.gather_from_sequence_parallel_region(inputs, group=group)
        elif not is_output:
            inputs = tensor_parallel.copy_to_tensor_model_parallel_region(inputs, group)

        output = self.local(module, inputs.flatten(0, 1)).unsqueeze(1)

        if is_output and module.sequence_parallel:
            output = tensor_parallel.reduce_scatter_to_sequence_parallel_region(output, group)
        elif is_output:
            output = tensor_parallel.reduce_from_tensor_model_parallel_region(output, group)
        if module.bias is not None:
            output = output + module.bias
        return output, None


def swap_product(module: torch.nn.Module, product: Product) -> None:
    """Make the projection `module` compute with `product`."""
    if "forward" in vars(module):
        raise ValueError(f"this {type(module).__name__} has a swapped product already, and can have only one")
    if isinstance(module, StackedLinear):
        module.forward = functools.partial(product.grouped, module)  # type: ignore[method-assign]
    else:
        module.forward = functools.partial(product.linear, module)
