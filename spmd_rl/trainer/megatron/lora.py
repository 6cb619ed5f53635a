"""Low-rank adapters within Megatron's projections.

Under tensor parallelism a rank adds its part of the adapter's product to its part of W's, so an adapter needs no
exchange of its own. The factor that all those ranks hold gets a part of its gradient on each, and Megatron sums them.
"""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from torch import Tensor

from spmd_rl.kernels.plain import AutogradContext, adapted_product
from spmd_rl.model.adapter import Adapter, Factor, Factors, Place
from spmd_rl.model.names import Names, Split
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.sites import Site
from spmd_rl.trainer.megatron.convert import Chunk, MegatronModule, MegatronParameter, Shard, named_weights
from spmd_rl.trainer.megatron.experts import StackedLinear, grouped_product
from spmd_rl.trainer.megatron.groups import tensor_group
from spmd_rl.trainer.megatron.products import LocalProduct, Product, swap_product


class Adapters:
    """The adapters of this rank's layers. `attach` them before DDP wraps the chunks, so that it finds the factors."""

    def __init__(self, model: Pretrained, adapter: Adapter, seed: int) -> None:
        self._model = model
        self._adapter = adapter
        self._seed = seed
        self._parameters: dict[Site, dict[Factor, MegatronParameter]] = {}
        self._products: dict[Site, _LowRankProduct] = {}
        self.shards: list[Shard] = []

    def attach(self, chunks: list[Chunk], trainable: bool) -> None:
        """Give the targeted projections of these chunks their factors, and a product that uses them."""
        modules = {name.removesuffix(".weight"): module for name, module, _ in named_weights(chunks)}
        for site in self._adapter.targets:
            module = modules.get(site.name)
            if module is None:  # another pipeline stage has it
                continue
            factors = self._adapter.factors(site)
            self._parameters[site] = {factor: self._add_parameter(factor, module, trainable) for factor in factors}
            self._products[site] = _LowRankProduct(self._model, self._adapter, site, self._parameters[site])
            swap_product(module, self._products[site])
        for chunk in chunks:
            for module in chunk.modules():
                if isinstance(module, LanguageModelEmbedding):
                    module.register_forward_hook(_require_gradient)

    def whole(self, grads: bool = False) -> Iterator[tuple[Site, Factors]]:
        """Collective, to its end. Yield the complete factors (or gradient buffers) of all layers, on every rank."""
        for site in self._adapter.targets:
            yield site, {factor: self._gather(factor, grads) for factor in self._adapter.factors(site)}

    def at_the_start(self) -> contextlib.ContextDecorator:
        """Return a context in which the model computes as it did before any update."""
        start: dict[Site, Factors] = {}
        if self._adapter.stored:  # a new adapter is just left out
            for site, parameters in self._parameters.items():
                start[site] = {
                    factor: self._starting_values(factor).to(parameter.data) for factor, parameter in parameters.items()
                }

        @contextlib.contextmanager
        def using_the_start() -> Iterator[None]:
            for site, product in self._products.items():
                product.factors = start.get(site)
            try:
                yield
            finally:
                for site, product in self._products.items():
                    product.factors = self._parameters[site]

        return using_the_start()

    def _starting_values(self, factor: Factor) -> Tensor:
        """Return this rank's part of the factor as it is before any update."""
        complete = self._adapter.start(factor, self._seed)
        return complete[factor.index(_place(factor.site))].contiguous()

    def _add_parameter(self, factor: Factor, module: MegatronModule, trainable: bool) -> MegatronParameter:
        site = factor.site
        place = _place(site)
        values = self._starting_values(factor).to(module.weight.data, copy=True)
        parameter: MegatronParameter = torch.nn.Parameter(values, requires_grad=trainable)
        module.register_parameter(f"lora_{factor.letter}{factor.part}", parameter)
        parameter.allreduce = module.weight.allreduce
        # Of a factor that all TP ranks hold, only one rank's copy counts in the gradient's norm.
        parameter.tensor_model_parallel = factor.is_split or place.tp == 1
        parameter.sum_gradients_across_tp_domain = not parameter.tensor_model_parallel

        split = _split_of(factor)
        sections = (site.rows[factor.part],) if split == "rows" else ()
        if site.experts:
            local_experts = site.experts // place.ep
            first = place.ep_rank * local_experts
            for index, name in enumerate(factor.names[first : first + local_experts]):
                self.shards.append(Shard(name, Names(split, site.served, (name,), sections), module, parameter, index))
        else:
            (name,) = factor.names
            self.shards.append(Shard(name, Names(split, site.served, (name,), sections), module, parameter))
        return parameter

    def _gather(self, factor: Factor, grads: bool) -> Tensor:
        """Collective. Return the complete factor, or its gradient buffer."""

        def values_of(parameter: MegatronParameter) -> Tensor:
            return parameter.main_grad if grads else parameter.data

        site = factor.site
        if site.experts:
            group = parallel_state.get_expert_tensor_model_pipeline_parallel_group()
        else:
            group = parallel_state.get_model_parallel_group()
        is_local = site in self._parameters
        if is_local and group.size() == 1:
            return values_of(self._parameters[site][factor])

        # Each value comes from one rank, and is 0 on the others.
        complete = values_of(self.shards[0].parameter).new_zeros(factor.shape)
        place = _place(site)
        if is_local and (factor.is_split or place.tp_rank == 0):
            complete[factor.index(place)] = values_of(self._parameters[site][factor])
        dist.all_reduce(complete, group=group)
        return complete


class _LowRankProduct(LocalProduct):
    """x (W + scale * B A)^T for one projection."""

    def __init__(self, model: Pretrained, adapter: Adapter, site: Site, factors: Factors) -> None:
        self.factors: Factors | None = factors  # None leaves the adapter out
        self._adapter = adapter
        self._site = site
        self._tp = _place(site).tp
        self._row_groups = 1
        if site.name.endswith("linear_qkv"):  # whose rows are ordered by key/value group
            self._row_groups = model.attention_in(site.layer).groups // self._tp

    def linear(self, module: MegatronModule, inputs: Tensor, **_: object) -> tuple[Tensor, Tensor | None]:
        if self.factors is None:
            return Product.linear(self, module, inputs)
        return super().linear(module, inputs)

    def local(self, module: MegatronModule, inputs: Tensor) -> Tensor:
        assert self.factors is not None
        first, second = self._adapter.joined(self._site, self.factors, self._tp, self._row_groups)
        return _AdaptedLinear.apply(inputs, module.weight, first, second, self._adapter.scale)

    def grouped(self, module: StackedLinear, rows: Tensor, ends: Tensor) -> Tensor:
        output = super().grouped(module, rows, ends)
        if self.factors is None:
            return output
        first, second = self._adapter.joined(self._site, self.factors, self._tp)
        inner = grouped_product(rows, first, ends)
        return output.add(grouped_product(inner, second, ends), alpha=self._adapter.scale)


class _AdaptedLinear(torch.autograd.Function):
    """x (W + scale * B A)^T for a frozen W, with no pass to add up the two products. A is `first`, and B `second`."""

    @staticmethod
    def forward(
        ctx: AutogradContext, inputs: Tensor, weight: Tensor, first: Tensor, second: Tensor, scale: float
    ) -> Tensor:
        inner = inputs @ first.T
        ctx.scale = scale
        ctx.save_for_backward(inputs, inner, weight, first, second)
        return adapted_product(inputs, weight.T, inner, second.T, scale)

    @staticmethod
    def backward(ctx: AutogradContext, d_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, inner, weight, first, second = ctx.saved_tensors
        d_inner = d_output @ second
        d_first = _scaled_product(d_inner.T, inputs, ctx.scale)
        d_second = _scaled_product(d_output.T, inner, ctx.scale)
        d_inputs = adapted_product(d_output, weight, d_inner, first, ctx.scale)
        return d_inputs, None, d_first, d_second, None


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """Compute `scale * left @ right` in one kernel."""
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


def _require_gradient(_embedding: LanguageModelEmbedding, _inputs: object, output: Tensor) -> Tensor:
    """After a frozen embedding, recomputed layers would otherwise have no backward pass."""
    return output.detach().requires_grad_(torch.is_grad_enabled())


def _split_of(factor: Factor) -> Split:
    if not factor.is_split:
        return "none"
    return "columns" if factor.letter == "A" else "rows"


def _place(site: Site) -> Place:
    """Return this rank's place among those that split the projection."""
    group = tensor_group(site.experts > 0)
    if not site.experts:
        return Place(group.rank(), group.size())
    expert_group = parallel_state.get_expert_model_parallel_group()
    return Place(group.rank(), group.size(), expert_group.rank(), expert_group.size())
