"""The projections of a model that can be quantized or adapted, under the names that the libraries give them."""

from collections.abc import Iterator
from dataclasses import dataclass

from spmd_rl.model.architecture import Architecture, Block
from spmd_rl.model.latent_attention import LatentAttention


@dataclass(frozen=True)
class Site:
    """One matrix product of the trainer. It may fuse several stored tensors, such as Q, K and V."""

    name: str  # Megatron's
    stored: tuple[str, ...]  # Hugging Face's modules; an expert's have {} for its number
    served: str  # vLLM's weight
    layer: int
    width: int  # of its input
    is_output: bool  # the last of its block, whose input tensor parallelism splits
    rows: tuple[tuple[int, ...], ...]  # of each stored tensor, in the runs of which each rank has a share
    experts: int = 0
    is_whole: bool = False  # tensor parallelism does not split it

    @property
    def key(self) -> str:
        """The name by which messages and quantizers.json know it."""
        return self.stored[0].replace(".{}", "")

    @property
    def aliases(self) -> list[str]:
        """The names that a user's or a recipe's pattern may match."""
        as_sequential_experts = self.name.replace(".experts.", ".experts.local_experts.0.")
        return [self.name, as_sequential_experts, *(name.format(0) for name in self.stored)]

    def modules(self) -> Iterator[tuple[str, int]]:
        """Yield the name of each stored module, with its expert's number."""
        for expert in range(self.experts or 1):
            for name in self.stored:
                yield name.format(expert), expert


def sites_of(model: Architecture) -> list[Site]:
    """List all of a model's sites, layer by layer."""
    sites: list[Site] = []
    for layer, blocks in enumerate(model.layers):
        for block in blocks:
            sites.extend(_sites_of_block(model, layer, block))
    return sites


def stored_modules(model: Architecture) -> list[str]:
    """List the stored modules of all sites. Those of experts have {} for the expert's number."""
    return [name for site in sites_of(model) for name in site.stored]


def _sites_of_block(model: Architecture, layer: int, block: Block) -> Iterator[Site]:
    hidden = model.config.hidden_size

    def site(part: str, width: int = hidden, rows: int = hidden, experts: int = 0) -> Site:
        name = f"decoder.layers.{layer}.{part}"
        names = model.names(f"{name}.weight")
        return Site(
            name=name,
            stored=tuple(weight.removesuffix(".weight") for weight in names.stored),
            served=names.served,
            layer=layer,
            width=width,
            is_output=names.split == "columns",
            rows=names.sections_for(rows),
            experts=experts,
            is_whole=names.split == "none",
        )

    def mlp(path: str, width: int, experts: int = 0) -> Iterator[Site]:
        first_rows = 2 * width if model.is_gated else width
        yield site(f"{path}.linear_fc1", rows=first_rows, experts=experts)
        yield site(f"{path}.linear_fc2", width=width, experts=experts)

    attention = model.attention_in(layer)
    if block == "attention" and isinstance(attention, LatentAttention):
        yield site("self_attention.to_latents", rows=attention.latent_rows)
        yield site("self_attention.to_queries", width=attention.query_rank or hidden, rows=attention.query_rows)
        yield site("self_attention.to_keys_and_values", width=attention.latent_rank, rows=attention.key_value_rows)
        yield site("self_attention.linear_proj", width=attention.width)
    elif block == "attention":
        yield site("self_attention.linear_qkv")
        yield site("self_attention.linear_proj", width=attention.width)
    elif block == "mixer":
        assert model.mixer is not None
        projections = [name.removesuffix(".weight") for name in model.mixer.parts if name.endswith("_proj.weight")]
        for part in projections[:-1]:
            yield site(part)
        yield site(projections[-1], width=model.mixer.width)
    elif block == "mlp":
        yield from mlp("mlp", model.mlp_width_in(layer))
    else:
        yield from mlp("mlp.experts", model.expert_width, model.experts)
        if model.shared_width:
            yield from mlp("mlp.shared_experts", model.shared_width)
