"""The projections of a model that can be quantized, under the names that Megatron and Hugging Face give them."""

from collections.abc import Iterator
from dataclasses import dataclass

from spmd_rl.architecture import Architecture, Block


@dataclass(frozen=True)
class Site:
    """One product of the trainer. Stored tensors that it fuses, such as Q, K and V, have one scale between them."""

    name: str  # Megatron's
    stored: tuple[str, ...]  # Hugging Face's modules; an expert's have {} for its number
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
    owner = "mixer" if model.is_hybrid else "self_attn" if block == "attention" else "mlp"

    def pair(ours: tuple[str, str], first: tuple[str, ...], last: str, width: int, experts: int = 0) -> Iterator[Site]:
        for name, stored, is_output in ((ours[0], first, False), (ours[1], (last,), True)):
            names = tuple(f"{model.trunk}.layers.{layer}.{owner}.{each}" for each in stored)
            size = width if is_output else model.config.hidden_size
            yield Site(f"decoder.layers.{layer}.{name}", names, layer, size, is_output, experts)

    def mlp(ours: str, theirs: str, width: int, experts: int = 0) -> Iterator[Site]:
        first = (f"{theirs}up_proj",) if model.is_hybrid else (f"{theirs}gate_proj", f"{theirs}up_proj")
        return pair((f"mlp.{ours}linear_fc1", f"mlp.{ours}linear_fc2"), first, f"{theirs}down_proj", width, experts)

    if block == "attention":
        ours = "self_attention.linear_qkv", "self_attention.linear_proj"
        yield from pair(
            ours, ("q_proj", "k_proj", "v_proj"), "o_proj", model.config.num_attention_heads * model.head_dim
        )
    elif block == "mamba":
        assert model.mamba is not None
        yield from pair(("mixer.in_proj", "mixer.out_proj"), ("in_proj",), "out_proj", model.mamba.width)
    elif block == "mlp":
        yield from mlp("", "", model.mlp_width)
    else:
        yield from mlp("experts.", "experts.{}.", model.expert_width, model.experts)
        if model.shared_width:
            yield from mlp("shared_experts.", "shared_experts.", model.shared_width)
