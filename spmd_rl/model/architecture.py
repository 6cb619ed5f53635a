"""What a family declares. The values here are a plain transformer's, and a family overrides what differs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

from transformers import PreTrainedConfig

from spmd_rl.model.attention import Attention, RopeParameters
from spmd_rl.model.delta_net import DeltaNet
from spmd_rl.model.mamba import Mamba
from spmd_rl.model.names import HEAD, TRANSFORMER_PARTS, Names, Paths, names_of
from spmd_rl.model.read import StoredWeights, Tensors, Wrapping, with_prefix

KV_BLOCK_TOKENS = 16
_VOCAB_MULTIPLE = 64  # vLLM's padding, which the trainer must copy in order to share the embeddings
_PENDING_COUNTS_BYTES = 8  # which vLLM lays out beside a delta net's pending tokens

type Block = Literal["attention", "mixer", "mlp", "moe"]  # a mixer is recurrent


class CacheBytes(NamedTuple):
    """What an engine's cache takes on one rank."""

    per_token: int
    per_sequence: int  # whatever its length


@dataclass(frozen=True)
class Architecture:
    config: PreTrainedConfig  # the text model's

    # What the libraries call the family
    model_type: ClassVar[str]  # as in config.json
    exported_model_type: ClassVar[str | None] = None  # if transformers knows the architecture by another
    architecture: ClassVar[str]  # the class of the text model
    whole_architecture: ClassVar[str | None] = None  # the class of a larger model that contains the text model
    vllm_class: ClassVar[str]  # as MODULE:CLASS, within vllm.model_executor.models unless it begins with `vllm.`

    # What it computes, beside the blocks that `attention` and `mixer` declare
    activation: ClassVar[Literal["swiglu", "geglu", "clamped_swiglu", "relu2"]] = "swiglu"
    has_moe_biases: ClassVar[bool] = False  # on routers and in experts
    has_output_norms: ClassVar[bool] = False  # a norm after each block, as well as before it
    has_layer_scalars: ClassVar[bool] = False  # a stored constant, by which each layer multiplies its output
    # The shared expert and the routed ones each have their own norms around them, and the router has learned scales.
    has_experts_beside_mlp: ClassVar[bool] = False
    norm_offset: ClassVar[int] = 0  # which is added to a norm's weight

    # What it can do
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "llama3", "yarn")  # any other is refused
    allows_partial_rope: ClassVar[bool] = False  # if not, a configuration that asks for partial RoPE is refused
    allows_windows: ClassVar[bool] = False  # if not, a configuration that asks for sliding windows is refused
    without_context_parallelism: ClassVar[str | None] = None  # the layers that cannot have it, in words
    modules_without_peft_support: ClassVar[tuple[str, ...]] = ()  # the modules whose adapters PEFT does not load
    overflows_fp16: ClassVar[bool] = False  # the published models do
    has_packed_form: ClassVar[bool] = True  # in which a quantized run's export can be served
    gpu_packages: ClassVar[tuple[str, ...]] = ()  # the optional packages that it needs on a GPU

    # Where its weights are
    stored_paths: ClassVar[Paths] = Paths()  # in Hugging Face's files
    served_paths: ClassVar[Paths] = Paths()  # in vLLM
    wrapping: ClassVar[Wrapping] = Wrapping()  # how the text model lies within `whole_architecture`
    former_names: ClassVar[dict[str, str]] = {}  # how the names of stored weights may begin, and what we call that
    untrained_prefixes: ClassVar[tuple[str, ...]] = ()  # of the tensors that only pass through to an export
    unpacks: ClassVar[str | None] = None  # the method of quantization that `from_files` undoes

    @property
    def layers(self) -> list[tuple[Block, ...]]:
        """The blocks of each layer."""
        return [("attention", "moe" if self.experts else "mlp")] * self.config.num_hidden_layers

    @property
    def attention(self) -> Attention:
        """The attention block. A family adds to it with `replace(super().attention, ...)`."""
        config = self.config
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        layer_types = tuple(getattr(config, "layer_types", None) or ())

        window = getattr(config, "sliding_window", None)
        if layer_types:
            windows = tuple(window if kind == "sliding_attention" else None for kind in layer_types)
        else:
            windows = (window,) * len(self.layers)

        ropes = getattr(config, "rope_parameters", None) or {}
        if "rope_type" in ropes:  # one RoPE for all layers
            ropes = {None: ropes}

        return Attention(
            heads=config.num_attention_heads,
            groups=config.num_key_value_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            windows=windows,
            layer_types=layer_types,
            ropes=ropes,
        )

    def attention_in(self, layer: int) -> Attention:
        """Return this layer's attention block. Layers of different types may differ in their keys and values."""
        return self.attention

    @property
    def mixer(self) -> Mamba | DeltaNet | None:
        """The recurrent block, if the family has one."""
        return None

    @cached_property
    def parts(self) -> dict[str, Names]:
        """The weights within a layer's blocks, by Megatron's names."""
        parts = TRANSFORMER_PARTS | self.attention.parts
        if self.mixer is not None:
            parts |= self.mixer.parts
        return parts

    @property
    def norm_eps(self) -> float:
        return self.config.rms_norm_eps

    @property
    def embedding_scale(self) -> float:
        return 1

    @property
    def per_layer_width(self) -> int:
        """The width of the further embedding that each layer gets of a token; 0 without any."""
        return 0

    def mlp_width_in(self, layer: int) -> int:
        return self.mlp_width

    @property
    def logit_soft_cap(self) -> float | None:
        """With a cap, each logit becomes `cap * tanh(logit / cap)`."""
        return None

    @property
    def padding_id(self) -> int | None:
        """The embedding's `padding_idx` in Hugging Face's model."""
        if self.config.pad_token_id is None:
            return None
        return self.config.pad_token_id % self.config.vocab_size  # it may count from the end

    @property
    def experts(self) -> int:
        """The number of experts in each MoE layer; 0 for a dense model."""
        return 0

    @property
    def experts_per_token(self) -> int:
        return self.config.num_experts_per_tok

    @property
    def shared_width(self) -> int:
        """The width of the shared expert, to which every token goes; 0 without one."""
        return 0

    @property
    def megatron_settings(self) -> dict[str, object]:
        """Further fields of Megatron's `TransformerConfig`, such as how the router chooses."""
        return {}

    def unsupported(self) -> Iterator[str]:
        """Yield what the configuration asks for that we would compute wrongly."""
        config = self.config
        attention = self.attention
        if any(attention.windows) and not self.allows_windows:
            yield "sliding-window attention"

        refused_settings = ["attn_logit_softcapping"]
        if not self.logit_soft_cap:
            refused_settings.append("final_logit_softcapping")
        if not attention.has_qkv_bias:
            refused_settings += ["attention_bias", "mlp_bias"]
        for name in refused_settings:
            if getattr(config, name, None):
                yield name

        for rope in attention.ropes.values():
            if rope["rope_type"] not in self.rope_types:
                yield f"RoPE of type {rope['rope_type']!r}"
        if attention.has_partial_rope and not self.allows_partial_rope:
            yield "partial_rotary_factor"
        if "swiglu" in self.activation and config.hidden_act != "silu":
            yield f"the activation {config.hidden_act!r}"

    def from_files(self, stored: StoredWeights) -> StoredWeights:
        """Return the text model's tensors as `parts` names them."""
        prefixes = {theirs: ours for ours, theirs in self.wrapping.prefixes.items()} | self.former_names
        return stored.renamed(lambda name: with_prefix(name, prefixes)).unstacked(self.experts)

    def to_files(self, tensors: Tensors) -> Tensors:
        """Return the tensors as the family's files hold them."""
        return ((with_prefix(name, self.wrapping.prefixes), tensor) for name, tensor in tensors)

    def to_vllm(self, tensors: Tensors) -> Tensors:
        """Return the tensors as vLLM's loaders take them."""
        return tensors

    # The rest follows from the above.

    def names(self, ours: str) -> Names:
        """Return the other libraries' names of the weight that Megatron calls `ours`."""
        parts = self.parts
        if ours.endswith(".linear_qkv.weight"):  # whose rows depend on the layer
            parts = self.attention_in(int(ours.split(".")[2])).parts
        return names_of(ours, parts, self.stored_paths, self.served_paths)

    @cached_property
    def attentions(self) -> list[Attention]:
        """The attention block of each layer that has one."""
        return [self.attention_in(layer) for layer in self.layers_with("attention")]

    @cached_property
    def attentions_with_cache(self) -> dict[int, Attention]:
        """The attention blocks that have a cache of their own, by their layers' numbers."""
        by_layer = zip(self.layers_with("attention"), self.attentions, strict=True)
        return {layer: block for layer, block in by_layer if not block.borrows_cache}

    @property
    def beside_the_stream(self) -> str | None:
        """What passes between layers beside the residual stream, in words. It rules out TP and PP."""
        if self.per_layer_width:
            return "per-layer embeddings"
        if len(self.attentions_with_cache) < len(self.attentions):
            return "layers that share a cache"
        return None

    def settings_other_than(self, supported: Mapping[str, object]) -> Iterator[str]:
        """Yield, for `unsupported`, each setting that has another value in the configuration than in `supported`."""
        for name, supported_value in supported.items():
            value = getattr(self.config, name, supported_value)
            if value != supported_value:
                yield f"{name} {value!r}"

    @property
    def is_gated(self) -> bool:
        """Whether an MLP's first projection has two halves, of which one gates the other."""
        return self.activation != "relu2"

    def cache_bytes(self, tp: int, value_bytes: int, device_type: str = "cuda") -> CacheBytes:
        """Return what an engine's cache takes on each of its `tp` ranks."""
        layer_token_bytes = self.attention.cached_on_a_rank(tp) * value_bytes
        attention_layers = self.count("attention")
        mixer_layers = self.count("mixer")
        if self.mixer is None or not mixer_layers:
            by_layer = [block.cached_on_a_rank(tp) * value_bytes for block in self.attentions_with_cache.values()]
            # A sample may waste part of a block, and repeats its prompt's last block. All layers' are equally large.
            block_bytes = KV_BLOCK_TOKENS * max(by_layer, default=0)
            return CacheBytes(sum(by_layer), per_sequence=2 * len(by_layer) * block_bytes)

        # vLLM gives a block of keys and values the size of a mixer's state, and pads the layers into equal groups.
        convolution_bytes = sum(self.mixer.conv_rows) * (self.mixer.kernel - 1) * value_bytes
        state_bytes = (convolution_bytes + self.mixer.state_size * 4) // tp
        if device_type == "cuda" and isinstance(self.mixer, DeltaNet) and self.mixer.fits_decode_kernel:
            state_bytes += self.mixer.pending_bytes(value_bytes) // tp + _PENDING_COUNTS_BYTES
        page_bytes = _round_up(state_bytes, KV_BLOCK_TOKENS * layer_token_bytes)
        attention_layers, mixer_layers = pad_into_groups(attention_layers, mixer_layers)
        return CacheBytes(attention_layers * layer_token_bytes, (attention_layers + mixer_layers) * page_bytes)

    @property
    def caches_prompts(self) -> bool:
        """Whether the engine's samples of a group go on from one copy of their prompt."""
        return self.mixer is None

    def split_sizes(self) -> dict[str, int]:
        """Return the sizes that tensor parallelism must divide, each under its name in words."""
        sizes = {
            "key/value heads": math.gcd(self.attention.groups, *(block.groups for block in self.attentions)),
            "padded vocabulary rows": self.padded_vocab_size,
            "MLP units": self.mlp_width,
            "shared expert's units": self.shared_width,
        }
        if self.mixer is not None:
            sizes[f"{type(self.mixer).__name__} groups"] = self.mixer.groups
        return sizes

    def count(self, block: Block) -> int:
        """Return the number of layers that have such a block."""
        return sum(block in layer for layer in self.layers)

    def layers_with(self, block: Block) -> list[int]:
        """Return the numbers of the layers that have such a block."""
        return [number for number, blocks in enumerate(self.layers) if block in blocks]

    @property
    def embedding(self) -> str:
        """The stored name of the embedding's weight."""
        return self.names("embedding.word_embeddings.weight").stored[0]

    @cached_property
    def tables(self) -> tuple[str, ...]:
        """The stored names of the weights that have a row for each token id, and which the trainer pads."""
        if self.per_layer_width:
            return self.embedding, HEAD, self.names("per_layer_embedding.table").stored[0]
        return self.embedding, HEAD

    @property
    def head_dim(self) -> int:
        return self.attention.head_dim

    @property
    def ropes(self) -> dict[str | None, RopeParameters]:
        return self.attention.ropes

    @property
    def head_sizes(self) -> list[int]:
        """The sizes that heads have in any layer, from the smallest on."""
        return sorted({self.attention.head_dim, *(block.head_dim for block in self.attentions)})

    @property
    def mlp_width(self) -> int:
        return self.config.intermediate_size if self.count("mlp") else 0

    @property
    def expert_width(self) -> int:
        return self.config.moe_intermediate_size if self.experts else 0

    @property
    def chosen_share(self) -> float:
        """The share of a layer's experts that one token goes to."""
        if not self.experts:
            return 0
        return self.experts_per_token / self.experts

    @property
    def padded_vocab_size(self) -> int:
        return _round_up(self.config.vocab_size, _VOCAB_MULTIPLE)

    @property
    def context_length(self) -> int:
        rope = self.attention.ropes.get(None)
        if rope and rope["rope_type"] == "yarn":
            return int(rope["original_max_position_embeddings"] * rope["factor"])
        return self.config.max_position_embeddings


def pad_into_groups(first: int, second: int) -> tuple[int, int]:
    """Return the numbers of two kinds of layers, once vLLM's cache has padded each kind into groups of one size."""
    counts = [count for count in (first, second) if count]
    group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    return _round_up(first, group), _round_up(second, group)


def _round_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple
