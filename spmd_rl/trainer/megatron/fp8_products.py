"""`--train.products fp8`: the dense projections multiply in FP8. Weights and gradients keep their own types."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from spmd_rl.kernels import fp8
from spmd_rl.kernels.plain import AutogradContext, added_to_buffer
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.fp8_products import fp8_sites
from spmd_rl.trainer.megatron.convert import Chunk, MegatronModule, MegatronParameter, named_weights
from spmd_rl.trainer.megatron.products import LocalProduct, swap_product


class Fp8Products:
    """The FP8 products of this rank's layers."""

    def __init__(self, model: Pretrained, chunks: list[Chunk], tp: int) -> None:
        modules = {name.removesuffix(".weight"): module for name, module, _ in named_weights(chunks)}
        self._products = []
        for site in fp8_sites(model, tp):
            if site.name in modules:  # or another pipeline stage has it
                self._products.append(_Fp8Product())
                swap_product(modules[site.name], self._products[-1])

    @contextlib.contextmanager
    def in_a_pass(self, keeps_weights: bool) -> Iterator[None]:
        """Wrap the micro-batches of one pass. With `keeps_weights`, the first rounds the weights for all of them."""
        for product in self._products:
            product.forget(keeps_weights)
        try:
            yield
        finally:
            for product in self._products:
                product.forget(keeps_weights=False)


class _Fp8Product(LocalProduct):
    """One projection, with its weight in FP8: by rows for the forward pass, and by columns for the backward pass."""

    def __init__(self) -> None:
        self._keeps_weights = False
        self._rows: fp8.Rows | None = None
        self._columns: fp8.Rows | None = None

    def forget(self, keeps_weights: bool) -> None:
        self._keeps_weights = keeps_weights
        self._rows = None
        self._columns = None

    def rows(self, weight: Tensor) -> fp8.Rows:
        rows = self._rows or fp8.round_rows(weight)
        if self._keeps_weights:
            self._rows = rows
        return rows

    def columns(self, weight: Tensor, row_scales: Tensor) -> fp8.Rows:
        columns = self._columns or fp8.round_columns(weight, row_scales)
        if self._keeps_weights:
            self._columns = columns
        return columns

    def local(self, module: MegatronModule, inputs: Tensor) -> Tensor:
        return _Fp8Linear.apply(inputs, module.weight, self)


class _Fp8Linear(torch.autograd.Function):
    """x W^T. It keeps x only in FP8, and adds W's gradient straight to its fp32 buffer."""

    @staticmethod
    def forward(ctx: AutogradContext, inputs: Tensor, weight: MegatronParameter, product: _Fp8Product) -> Tensor:
        rounded_inputs = fp8.round_rows(inputs)
        rounded_weight = product.rows(weight)
        ctx.weight = weight
        ctx.product = product
        ctx.save_for_backward(*rounded_inputs, rounded_weight.scales)
        return fp8.product(rounded_inputs, rounded_weight, inputs.dtype)

    @staticmethod
    def backward(ctx: AutogradContext, d_output: Tensor) -> tuple[Tensor, Tensor, None]:
        input_values, input_scales, weight_scales = ctx.saved_tensors
        weight = ctx.weight
        rounded = fp8.round_rows(d_output)
        d_inputs = fp8.product(rounded, ctx.product.columns(weight, weight_scales), d_output.dtype)
        fp8.add_outer_products(weight.main_grad, rounded, fp8.Rows(input_values, input_scales))
        return d_inputs, added_to_buffer(weight), None
