"""The projections of a model that can be quantized, under the names that the libraries give them."""

from collections.abc import Iterator
from dataclasses import dataclass

from spmd_rl.model.architecture import Architecture, Block


@dataclass(frozen=True)
class Site:
    """One product of the trainer. Stored tensors that it fuses, such as Q, K and V, have one scale between them."""

    name: str  # Megatron's
    stored: tuple[str, ...]  # Hugging Face's modules; an expert's have {} for its number
    served: str  # vLLM's weight
    layer: int
    width: int  # of its input
    is_output: bool  # the last of its block, whose input tensor parallelism splits
    experts: int = 0

    @property
    def key(self) -> str:
        return self.stored[0].replace(".{}", "")

    @property
    def aliases(self) -> list[str]:
        """What a pattern may match."""
        sequential = self.name.replace(".experts.", ".experts.local_experts.0.")
        return [self.name, sequential, *(name.format(0) for name in self.stored)]

    def modules(self) -> Iterator[tuple[str, int]]:
        """Each stored module, and its expert's number."""
        return ((name.format(expert), expert) for expert in range(self.experts or 1) for name in self.stored)


def sites_of(model: Architecture) -> list[Site]:
    return [site for at, blocks in enumerate(model.layers) for block in blocks for site in _block(model, at, block)]


def _block(model: Architecture, layer: int, block: Block) -> Iterator[Site]:
    def pair(first: str, last: str, width: int, experts: int = 0) -> Iterator[Site]:
        for part, size in ((first, model.config.hidden_size), (last, width)):
            names = model.names(f"{(name := f'decoder.layers.{layer}.{part}')}.weight")
            stored = tuple(each.removesuffix(".weight") for each in names.stored)
            yield Site(name, stored, names.served, layer, size, part == last, experts)

    def mlp(path: str, width: int, experts: int = 0) -> Iterator[Site]:
        return pair(f"{path}.linear_fc1", f"{path}.linear_fc2", width, experts)

    if block == "attention":
        width = model.config.num_attention_heads * model.head_dim
        yield from pair("self_attention.linear_qkv", "self_attention.linear_proj", width)
    elif block == "mamba":
        assert model.mamba is not None
        yield from pair("mixer.in_proj", "mixer.out_proj", model.mamba.width)
    elif block == "mlp":
        yield from mlp("mlp", model.mlp_width)
    else:
        yield from mlp("mlp.experts", model.expert_width, model.experts)
        if model.shared_width:
            yield from mlp("mlp.shared_experts", model.shared_width)
