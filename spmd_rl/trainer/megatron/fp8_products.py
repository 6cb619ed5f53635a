"""`--train.products fp8`: the dense projections multiply in FP8. Weights and gradients keep their own types."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from megatron.core.transformer.mlp import MLP
from torch import Tensor

from spmd_rl.kernels import fp8, fp8_swiglu
from spmd_rl.kernels.plain import AutogradContext, added_to_buffer
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.fp8_products import fp8_sites
from spmd_rl.trainer.megatron.convert import Chunk, MegatronModule, MegatronParameter, named_weights
from spmd_rl.trainer.megatron.products import LocalProduct, swap_product


class Fp8Products:
    """The FP8 products of this rank's layers."""

    def __init__(self, model: Pretrained, chunks: list[Chunk], tp: int) -> None:
        modules = {name.removesuffix(".weight"): module for name, module, _ in named_weights(chunks)}
        names = [site.name for site in fp8_sites(model, tp) if site.name in modules]  # those of this pipeline stage
        self._weights = {modules[name]: _Weight(modules[name].weight) for name in names}
        products: dict[MegatronModule, LocalProduct] = {
            module: _Fp8Product(weight) for module, weight in self._weights.items()
        }
        if model.activation == "swiglu" and model.mlp_width // tp <= fp8_swiglu.WIDEST:
            for mlp in (module for chunk in chunks for module in chunk.modules() if type(module) is MLP):
                if mlp.linear_fc1 in products and mlp.linear_fc2 in products:
                    products[mlp.linear_fc1] = _NoProduct()
                    products[mlp.linear_fc2] = _WholeMlp(self._weights[mlp.linear_fc1], self._weights[mlp.linear_fc2])
                    mlp.forward = functools.partial(_without_activation, mlp)
        for module, product in products.items():
            swap_product(module, product)

    @contextlib.contextmanager
    def in_a_pass(self, keeps_weights: bool) -> Iterator[None]:
        """Wrap the micro-batches of one pass. With `keeps_weights`, the first rounds the weights for all of them."""
        for weight in self._weights.values():
            weight.forget(keeps_weights)
        try:
            yield
        finally:
            for weight in self._weights.values():
                weight.forget(is_kept=False)


class _Weight:
    """A projection's weight in FP8: by rows for the forward pass, and by columns for the backward pass."""

    def __init__(self, parameter: MegatronParameter) -> None:
        self.parameter = parameter
        self._is_kept = False
        self._rows: fp8.Rows | None = None
        self._columns: fp8.Rows | None = None
        self._scales = torch.empty(0)  # of the rows

    def forget(self, is_kept: bool) -> None:
        self._is_kept = is_kept
        self._rows = None
        self._columns = None

    def forward(self, inputs: fp8.Rows) -> Tensor:
        """Return x W^T."""
        rows = self._rows or fp8.round_rows(self.parameter)
        self._scales = rows.scales
        if self._is_kept:
            self._rows = rows
        return fp8.product(inputs, rows, self.parameter.dtype)

    def backward(self, inputs: fp8.Rows, d_output: fp8.Rows) -> Tensor:
        """Add W's gradient to its fp32 buffer, and return that of x."""
        fp8.add_outer_products(self.parameter.main_grad, d_output, inputs)
        columns = self._columns or fp8.round_columns(self.parameter, self._scales)
        if self._is_kept:
            self._columns = columns
        return fp8.product(d_output, columns, self.parameter.dtype)


@dataclass(frozen=True)
class _Fp8Product(LocalProduct):
    weight: _Weight

    def local(self, module: MegatronModule, inputs: Tensor) -> Tensor:
        return _Fp8Linear.apply(inputs, self.weight.parameter, self.weight)


class _Fp8Linear(torch.autograd.Function):
    """x W^T, which keeps x only in FP8. The parameter is an argument so that autograd knows of it."""

    @staticmethod
    def forward(ctx: AutogradContext, inputs: Tensor, _parameter: Tensor, weight: _Weight) -> Tensor:
        rounded = fp8.round_rows(inputs)
        ctx.weight = weight
        ctx.save_for_backward(*rounded)
        return weight.forward(rounded)

    @staticmethod
    def backward(ctx: AutogradContext, d_output: Tensor) -> tuple[Tensor, Tensor, None]:
        d_inputs = ctx.weight.backward(fp8.Rows(*ctx.saved_tensors), fp8.round_rows(d_output))
        return d_inputs, added_to_buffer(ctx.weight.parameter), None


# A SwiGLU MLP is one step for autograd, so that the activation and its gradient can be written straight in FP8.
# Both projections are still called, for their exchanges among the ranks: the first only hands its input to the second.


def _without_activation(mlp: MLP, hidden_states: Tensor, **_: object) -> tuple[Tensor, Tensor | None]:
    inputs, _bias = mlp.linear_fc1(hidden_states)
    return mlp.linear_fc2(inputs)


class _NoProduct(LocalProduct):
    def local(self, module: MegatronModule, inputs: Tensor) -> Tensor:
        return inputs


@dataclass(frozen=True)
class _WholeMlp(LocalProduct):
    first: _Weight
    second: _Weight

    def local(self, module: MegatronModule, inputs: Tensor) -> Tensor:
        return _Fp8Mlp.apply(inputs, self.first.parameter, self.second.parameter, self)


class _Fp8Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, inputs: Tensor, _first: Tensor, _second: Tensor, mlp: _WholeMlp) -> Tensor:
        rounded = fp8.round_rows(inputs)
        mixed = mlp.first.forward(rounded)
        activated = fp8_swiglu.rounded_swiglu(mixed)
        ctx.mlp = mlp
        ctx.save_for_backward(*rounded, mixed, *activated)
        return mlp.second.forward(activated)

    @staticmethod
    def backward(ctx: AutogradContext, d_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        input_values, input_scales, mixed, *activated = ctx.saved_tensors
        mlp: _WholeMlp = ctx.mlp
        d_activated = mlp.second.backward(fp8.Rows(*activated), fp8.round_rows(d_output))
        d_mixed = fp8_swiglu.rounded_swiglu_gradient(mixed, d_activated)
        d_inputs = mlp.first.backward(fp8.Rows(input_values, input_scales), d_mixed)
        return d_inputs, added_to_buffer(mlp.first.parameter), added_to_buffer(mlp.second.parameter), None
