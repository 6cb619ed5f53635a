"""Low-rank adapters within Megatron's projections.

Under tensor parallelism a rank adds its part of the adapter's product to its part of W's, so an adapter needs no
exchange of its own. The factor that all those ranks hold gets a part of its gradient on each, and Megatron sums them.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from torch import Tensor

from spmd_rl.kernels.plain import adapted_product
from spmd_rl.model.adapter import Adapter, Factor, Factors, Place
from spmd_rl.model.names import Names, Split
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.sites import Site
from spmd_rl.trainer.megatron.convert import Shard, named_weights
from spmd_rl.trainer.megatron.experts import grouped_product
from spmd_rl.trainer.megatron.groups import tensor_group


class Adapters:
    """Those of this rank's layers. `attach` them before the chunks are wrapped, so that DDP finds the factors."""

    def __init__(self, model: Pretrained, adapter: Adapter, seed: int) -> None:
        self._model, self._adapter, self._seed = model, adapter, seed
        self._own: dict[Site, dict[Factor, Any]] = {}
        self._in_use: dict[Site, Factors] = {}
        self.shards: list[Shard] = []

    def attach(self, chunks: list[Any], trainable: bool) -> list[Any]:
        modules = {name.removesuffix(".weight"): module for name, module, _ in named_weights(chunks)}
        for site in (site for site in self._adapter.targets if site.name in modules):
            module = modules[site.name]
            self._own[site] = {factor: self._parameter(factor, module) for factor in self._adapter.factors(site)}
            for parameter in self._own[site].values():
                parameter.requires_grad_(trainable)
            module.forward = functools.partial(self._experts if site.experts else self._linear, site, module)
        for module in (module for chunk in chunks for module in chunk.modules()):
            if isinstance(module, LanguageModelEmbedding):  # or recomputed layers would have no backward pass
                module.register_forward_hook(lambda *x: x[-1].detach().requires_grad_(torch.is_grad_enabled()))
        self._in_use = dict(self._own)
        return chunks

    def whole(self, grads: bool = False) -> Iterator[tuple[Site, Factors]]:
        """Collective, to its end. The factors (or their gradient buffers) of all layers, on every rank."""
        for site in self._adapter.targets:
            yield site, {factor: self._gathered(factor, grads) for factor in self._adapter.factors(site)}

    def at_the_start(self) -> contextlib.ContextDecorator:
        """Within it, the model computes as it did before any update. A new adapter is just left out."""
        start: dict[Site, Factors] = {}
        for site, own in self._own.items() if self._adapter.stored else ():
            start[site] = {factor: self._start(factor).to(parameter.data) for factor, parameter in own.items()}

        @contextlib.contextmanager
        def swapped() -> Iterator[None]:
            self._in_use = start
            try:
                yield
            finally:
                self._in_use = dict(self._own)

        return swapped()

    def _start(self, factor: Factor) -> Tensor:
        return self._adapter.start(factor, self._seed)[factor.index(_place(factor.site))].contiguous()

    def _parameter(self, factor: Factor, module: Any) -> Any:
        place, site = _place(factor.site), factor.site
        parameter: Any = torch.nn.Parameter(self._start(factor).to(module.weight.data, copy=True))
        module.register_parameter(f"lora_{factor.letter}{factor.part}", parameter)
        parameter.allreduce = module.weight.allreduce
        parameter.tensor_model_parallel = factor.is_split or place.tp == 1  # else one rank's counts in the norm
        parameter.sum_gradients_across_tp_domain = not parameter.tensor_model_parallel

        split: Split = "none" if not factor.is_split else "columns" if factor.letter == "A" else "rows"
        sections = (site.rows[factor.part],) if split == "rows" else ()
        count = site.experts // place.ep
        for index, name in enumerate(factor.names[place.ep_rank * count :][: count or 1]):
            names = Names(split, site.served, (name,), sections)
            self.shards.append(Shard(name, names, module, parameter, index if site.experts else None))
        return parameter

    def _gathered(self, factor: Factor, grads: bool) -> Tensor:
        site, place = factor.site, _place(factor.site)
        group = parallel_state.get_model_parallel_group()
        if site.experts:
            group = parallel_state.get_expert_tensor_model_pipeline_parallel_group()
        own = self._own.get(site, {}).get(factor)
        values = None if own is None else own.main_grad if grads else own.data
        if values is not None and group.size() == 1:
            return values
        any_own = self.shards[0].parameter
        whole = (any_own.main_grad if grads else any_own.data).new_zeros(factor.shape)
        if values is not None and (factor.is_split or place.tp_rank == 0):
            whole[factor.index(place)] = values
        dist.all_reduce(whole, group=group)
        return whole

    def _linear(self, site: Site, module: Any, inputs: Tensor, **_: Any) -> tuple[Tensor, None]:
        if site not in self._in_use:
            return type(module).forward(module, inputs)
        group, tp = module.tp_group, module.tp_group.size()
        groups = self._model.config.num_key_value_heads // tp if site.name.endswith("linear_qkv") else 1
        if not site.is_output and module.sequence_parallel:
            inputs = tensor_parallel.gather_from_sequence_parallel_region(inputs, group=group)
        elif not site.is_output:
            inputs = tensor_parallel.copy_to_tensor_model_parallel_region(inputs, group)
        first, second = self._adapter.joined(site, self._in_use[site], tp, groups)
        output = _Product.apply(inputs.flatten(0, 1), module.weight, first, second, self._adapter.scale).unsqueeze(1)
        if site.is_output and module.sequence_parallel:
            output = tensor_parallel.reduce_scatter_to_sequence_parallel_region(output, group)
        elif site.is_output:
            output = tensor_parallel.reduce_from_tensor_model_parallel_region(output, group)
        return output if module.bias is None else output + module.bias, None

    def _experts(self, site: Site, module: Any, rows: Tensor, ends: Tensor) -> Tensor:
        output = grouped_product(rows, module.weight, ends)
        if site not in self._in_use:
            return output
        first, second = self._adapter.joined(site, self._in_use[site], _place(site).tp)
        return output.add(grouped_product(grouped_product(rows, first, ends), second, ends), alpha=self._adapter.scale)


class _Product(torch.autograd.Function):
    """x (W + scale * B A)^T for a frozen W, with no pass to add up the two products."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, first: Tensor, second: Tensor, scale: float) -> Tensor:
        ctx.scale, inner = scale, inputs @ first.T
        ctx.save_for_backward(inputs, inner, weight, first, second)
        return adapted_product(inputs, weight.T, inner, second.T, scale)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Any:
        inputs, inner, weight, first, second = ctx.saved_tensors
        d_inner, scale = d_output @ second, ctx.scale
        d_first, d_second = _scaled_product(d_inner.T, inputs, scale), _scaled_product(d_output.T, inner, scale)
        return adapted_product(d_output, weight, d_inner, first, scale), None, d_first, d_second, None


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """In one kernel."""
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


def _place(site: Site) -> Place:
    group = tensor_group(site.experts > 0)
    if not site.experts:
        return Place(group.rank(), group.size())
    experts = parallel_state.get_expert_model_parallel_group()
    return Place(group.rank(), group.size(), experts.rank(), experts.size())
