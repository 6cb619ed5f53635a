"""The projections of a model that can be quantized or adapted, under the names that the libraries give them."""

from collections.abc import Iterator
from dataclasses import dataclass

from spmd_rl.model.architecture import Architecture, Block


@dataclass(frozen=True)
class Site:
    """One product of the trainer. It may fuse several stored tensors, such as Q, K and V."""

    name: str  # Megatron's
    stored: tuple[str, ...]  # Hugging Face's modules; an expert's have {} for its number
    served: str  # vLLM's weight
    layer: int
    width: int  # of its input
    is_output: bool  # the last of its block, whose input tensor parallelism splits
    rows: tuple[tuple[int, ...], ...]  # of each stored tensor, in the runs of which each rank has a share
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
    hidden = model.config.hidden_size

    def site(part: str, width: int = hidden, rows: int = hidden, experts: int = 0) -> Site:
        names = model.names(f"{(name := f'decoder.layers.{layer}.{part}')}.weight")
        stored = tuple(each.removesuffix(".weight") for each in names.stored)
        runs = names.sections or ((rows // len(stored),),) * len(stored)
        return Site(name, stored, names.served, layer, width, names.split == "columns", runs, experts)

    def mlp(path: str, width: int, experts: int = 0) -> Iterator[Site]:
        yield site(f"{path}.linear_fc1", hidden, width * (1 + model.is_gated), experts)
        yield site(f"{path}.linear_fc2", width, experts=experts)

    if block == "attention":
        yield site("self_attention.linear_qkv")
        yield site("self_attention.linear_proj", model.config.num_attention_heads * model.head_dim)
    elif block == "mixer":
        assert model.mixer is not None
        *inputs, output = (name.removesuffix(".weight") for name in model.mixer.parts if name.endswith("_proj.weight"))
        yield from (*map(site, inputs), site(output, model.mixer.width))
    elif block == "mlp":
        yield from mlp("mlp", model.mlp_width)
    else:
        yield from mlp("mlp.experts", model.expert_width, model.experts)
        if model.shared_width:
            yield from mlp("mlp.shared_experts", model.shared_width)
