"""What passes between layers beside the residual stream: per-layer embeddings, and keys and values that are lent.

A recomputed layer has a backward pass of its own, which must end at leaves. So its readers get a leaf, and the tensor's
maker adds that leaf's gradient to its own once the later layers are done.
"""

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor
from torch.nn import functional

from spmd_rl.kernels.plain import AutogradContext
from spmd_rl.model.architecture import Architecture
from spmd_rl.trainer.megatron.packed_params import PackedParams
from spmd_rl.trainer.megatron.whole_linear import WholeLinear


def lend(packed: PackedParams, layer_type: str, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Leave keys and values for the later layers of this type, and return those with which the lender goes on."""
    if layer_type in packed.lent:  # the layer is being recomputed
        key_leaf, value_leaf = packed.lent[layer_type]
        return _Rejoin.apply(key, key, [key_leaf]), _Rejoin.apply(value, value, [value_leaf])
    if torch.is_grad_enabled():
        packed.lent[layer_type] = (key, value)
    else:
        packed.lent[layer_type] = (key.detach().requires_grad_(), value.detach().requires_grad_())
    return key, value


class _Rejoin(torch.autograd.Function):
    """Hands on `carrier`. When its gradient arrives, `source` gets those of the `leaves`, which are its parts."""

    @staticmethod
    def forward(ctx: AutogradContext, carrier: Tensor, source: Tensor, leaves: list[Tensor]) -> Tensor:
        ctx.leaves = leaves
        return carrier.clone()

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        gradients = [leaf.grad for leaf in ctx.leaves]
        for leaf in ctx.leaves:
            leaf.grad = None
        return gradient, torch.cat(gradients, -1), None


class PerLayerEmbedding(torch.nn.Module):
    """Gives each layer an input of its own, from a token's id and from its embedding."""

    def __init__(self, config: TransformerConfig, model: Architecture, device: torch.device) -> None:
        super().__init__()
        self._width = model.per_layer_width
        self._padding_id = model.padding_id
        columns = len(model.layers) * self._width
        table = torch.empty(model.padded_vocab_size, columns, dtype=config.params_dtype, device=device)
        self.table = torch.nn.Parameter(table)
        if config.perform_initialization:
            config.init_method(self.table)
        self.projection = WholeLinear(config, config.hidden_size, columns)
        self.norm = torch.nn.RMSNorm(self._width, config.layernorm_epsilon, dtype=config.params_dtype)

    def attach(self, stage: GPTModel) -> None:
        stage.per_layer_embedding = self
        stage.decoder.register_forward_pre_hook(self._before_layers, with_kwargs=True)

    def forward(self, ids: Tensor, embeddings: Tensor) -> Tensor:
        """Return [tokens, 1, all layers' inputs] for `ids` [tokens, 1] and `embeddings` [tokens, 1, hidden]."""
        looked_up = functional.embedding(ids, self.table, self._padding_id) * self._width**0.5
        projected, _ = self.projection(embeddings)
        by_layer = (projected * embeddings.shape[2] ** -0.5).unflatten(2, (-1, self._width))
        return (self.norm(by_layer).flatten(2) + looked_up) * 2**-0.5

    def _before_layers(
        self, _decoder: torch.nn.Module, arguments: tuple[()], keywords: dict[str, object]
    ) -> tuple[tuple[()], dict[str, object]]:
        packed = keywords["packed_seq_params"]
        embeddings = keywords["hidden_states"]
        assert isinstance(packed, PackedParams) and isinstance(embeddings, Tensor) and packed.ids is not None
        trains = torch.is_grad_enabled() and self.table.requires_grad
        with torch.set_grad_enabled(trains):
            inputs = self(packed.ids.T, embeddings)
        packed.layer_inputs = [part.requires_grad_(trains) for part in inputs.detach().split(self._width, 2)]
        if trains:
            keywords = keywords | {"hidden_states": _Rejoin.apply(embeddings, inputs, packed.layer_inputs)}
        return arguments, keywords


class PerLayerInput(torch.nn.Module):
    """A layer's last block: the stream gates the layer's own input, which is then projected back and normalized."""

    def __init__(self, config: TransformerConfig, width: int) -> None:
        super().__init__()
        self.gate = WholeLinear(config, config.hidden_size, width)
        self.projection = WholeLinear(config, width, config.hidden_size)
        self.norm = torch.nn.RMSNorm(config.hidden_size, config.layernorm_epsilon, dtype=config.params_dtype)

    def forward(self, stream: Tensor, own_input: Tensor) -> Tensor:
        gate, _ = self.gate(stream)
        projected, _ = self.projection(functional.gelu(gate, approximate="tanh") * own_input)
        return self.norm(projected)
