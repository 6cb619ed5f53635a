"""What a family declares. The values here are a plain transformer's, and a family overrides what differs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

from transformers import PreTrainedConfig

from spmd_rl.model.delta_net import DeltaNet
from spmd_rl.model.mamba import Mamba
from spmd_rl.model.names import TRANSFORMER_PARTS, Names, Paths, fused, names_of
from spmd_rl.model.read import StoredWeights, Tensors, Wrapping, with_prefix

KV_BLOCK_TOKENS = 16
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_SOFT_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")
_VOCAB_MULTIPLE = 64  # vLLM's padding, which the trainer must copy in order to share the embeddings

type Block = Literal["attention", "mixer", "mlp", "moe"]  # a mixer is recurrent


@dataclass(frozen=True)
class Architecture:
    config: PreTrainedConfig  # the text model's

    model_type: ClassVar[str]  # as in config.json
    architecture: ClassVar[str]  # the text model's
    whole_architecture: ClassVar[str | None] = None  # if that lies within a larger one,
    wrapping: ClassVar[Wrapping] = Wrapping()  # and how
    untrained_prefixes: ClassVar[tuple[str, ...]] = ()  # of the tensors that only pass through to an export
    vllm_class: ClassVar[str]  # as MODULE:CLASS, within vllm.model_executor.models
    vllm_config: ClassVar[dict[str, Any]] = {}  # what that class needs changed in the configuration
    activation: ClassVar[Literal["swiglu", "geglu", "clamped_swiglu", "relu2"]] = "swiglu"
    has_qkv_bias: ClassVar[bool] = False
    has_further_biases: ClassVar[bool] = False  # on attention's output, on routers and in experts
    has_sinks: ClassVar[bool] = False  # a learned logit for each head, which takes a share of its attention
    has_qk_norm: ClassVar[bool] = False
    has_rope: ClassVar[bool] = True
    has_partial_rope: ClassVar[bool] = False  # whether the configuration's is obeyed, or else refused
    has_windows: ClassVar[bool] = False  # likewise
    has_attention_gate: ClassVar[bool] = False  # each query head's rows are followed by as many for its gate
    has_output_norms: ClassVar[bool] = False  # after each block, too
    norm_offset: ClassVar[int] = 0  # which is added to a norm's weight
    without_context_parallelism: ClassVar[str | None] = None  # the layers that cannot have it
    beyond_peft: ClassVar[tuple[str, ...]] = ()  # the modules whose adapters PEFT does not load
    unpacks: ClassVar[str | None] = None  # the method of quantization that `from_files` undoes
    has_packed_form: ClassVar[bool] = True  # in which a quantized run's export can be served
    gpu_packages: ClassVar[tuple[str, ...]] = ()
    stored_paths: ClassVar[Paths] = Paths()  # in Hugging Face's files
    served_paths: ClassVar[Paths] = Paths()  # in vLLM
    former_names: ClassVar[dict[str, str]] = {}  # how the names of stored weights may begin, and what we call that

    @property
    def layers(self) -> list[tuple[Block, ...]]:
        return [("attention", "moe" if self.experts else "mlp")] * self.config.num_hidden_layers

    @cached_property
    def parts(self) -> dict[str, Names]:
        """The weights within a layer's blocks, by Megatron's names."""
        groups, queries = (
            self.config.num_key_value_heads,
            self.config.num_attention_heads * (1 + self.has_attention_gate),
        )
        rows = {"q_proj": (queries * self.head_dim,)} | dict.fromkeys(("k_proj", "v_proj"), (groups * self.head_dim,))
        qkv = {
            f"self_attention.linear_qkv.{leaf}": fused("qkv_proj", rows, groups, leaf) for leaf in ("weight", "bias")
        }
        return TRANSFORMER_PARTS | qkv | (self.mixer.parts if self.mixer else {})

    @property
    def norm_eps(self) -> float:
        return self.config.rms_norm_eps

    @property
    def embedding_scale(self) -> float:
        return 1

    @property
    def attention_scale(self) -> float:
        return self.head_dim**-0.5

    @property
    def padding_id(self) -> int | None:
        """The embedding's `padding_idx` in Hugging Face's model."""
        return None if (named := self.config.pad_token_id) is None else named % self.config.vocab_size

    @property
    def experts(self) -> int:
        """In each MoE layer; 0 for a dense model."""
        return 0

    @property
    def shared_width(self) -> int:
        """Of the expert that every token goes to."""
        return 0

    @property
    def mixer(self) -> Mamba | DeltaNet | None:
        return None

    @property
    def megatron_settings(self) -> dict[str, Any]:
        """Further fields of Megatron's `TransformerConfig`, such as how the router chooses."""
        return {}

    def unsupported(self) -> Iterator[str]:
        """What the configuration asks for that we would compute wrongly."""
        config = self.config
        if (packing := getattr(config, "quantization_config", None)) and packing.get(
            "quant_method", ""
        ) != self.unpacks:
            yield "quantized weights"
        if any(map(self.window, range(len(self.layers)))) and not self.has_windows:
            yield "sliding-window attention"
        biases = () if self.has_qkv_bias else ("attention_bias", "mlp_bias")
        yield from (name for name in (*_SOFT_CAPS, *biases) if getattr(config, name, None))
        yield from (
            f"RoPE of type {x['rope_type']!r}" for x in self.ropes.values() if x["rope_type"] not in _ROPE_TYPES
        )
        if any(x.get("partial_rotary_factor", 1) != 1 for x in self.ropes.values()) and not self.has_partial_rope:
            yield "partial_rotary_factor"
        if "swiglu" in self.activation and config.hidden_act != "silu":
            yield f"the activation {config.hidden_act!r}"

    def from_files(self, stored: StoredWeights) -> StoredWeights:
        """The text model's tensors as `parts` names them."""
        prefixes = {theirs: ours for ours, theirs in self.wrapping.prefixes.items()} | self.former_names
        return stored.renamed(lambda name: with_prefix(name, prefixes)).unstacked(self.experts)

    def to_files(self, tensors: Tensors) -> Tensors:
        return ((with_prefix(name, self.wrapping.prefixes), tensor) for name, tensor in tensors)

    def to_vllm(self, tensors: Tensors) -> Tensors:
        """As its loaders take them."""
        return tensors

    # The rest follows from the above.

    def names(self, ours: str) -> Names:
        """Of the weight that has this name in Megatron."""
        return names_of(ours, self.parts, self.stored_paths, self.served_paths)

    def differences(self, usual: dict[str, Any]) -> Iterator[str]:
        """The settings that the configuration has otherwise."""
        given = {name: getattr(self.config, name, value) for name, value in usual.items()}
        return (f"{name} {value!r}" for name, value in given.items() if value != usual[name])

    def window(self, layer: int) -> int | None:
        """How many tokens one sees in this layer, with itself."""
        kinds = getattr(self.config, "layer_types", None)
        return None if kinds and kinds[layer] != "sliding_attention" else getattr(self.config, "sliding_window", None)

    @property
    def ropes(self) -> dict[str | None, dict[str, Any]]:
        """By the type of layer, or under None for all."""
        given = self.config.rope_parameters if self.has_rope else {}
        return {None: given} if "rope_type" in given else given

    def rope_of(self, layer: int) -> str | None:
        """Its key in `ropes`."""
        return self.config.layer_types[layer] if self.ropes and None not in self.ropes else None

    @property
    def has_plain_heads(self) -> bool:
        """With no gate, no offset in their norms, and no part that RoPE leaves alone."""
        is_partial = any(rope.get("partial_rotary_factor", 1) != 1 for rope in self.ropes.values())
        return not (self.has_attention_gate or self.norm_offset or is_partial)

    @property
    def is_gated(self) -> bool:
        return self.activation != "relu2"

    def cache_bytes(self, tp: int, item: int) -> tuple[int, int]:
        """The engine's bytes for each token, and for each sequence whatever its length, at `item` bytes a value."""
        token = 2 * self.config.num_key_value_heads * self.head_dim // tp * item  # in one layer
        if self.mixer is None or not self.count("mixer"):
            token *= self.count("attention")
            return token, 2 * KV_BLOCK_TOKENS * token  # a sample may waste part of a block, and repeats a prompt's last
        # vLLM gives a block of keys and values the size of a mixer's state, and pads the layers into equal groups.
        state = (sum(self.mixer.conv_rows) * (self.mixer.kernel - 1) * item + self.mixer.state_size * 4) // tp
        page = math.ceil(state / (KV_BLOCK_TOKENS * token)) * KV_BLOCK_TOKENS * token
        counts = [count for count in (self.count("mixer"), self.count("attention")) if count]
        group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
        padded = [math.ceil(count / group) * group for count in counts]
        return sum(padded[1:]) * token, sum(padded) * page

    @property
    def caches_prompts(self) -> bool:
        """Whether the engine's samples of a group go on from one copy of their prompt."""
        return self.mixer is None

    def split_sizes(self) -> dict[str, int]:
        """What tensor parallelism must divide."""
        sizes = {"key/value heads": self.config.num_key_value_heads, "padded vocabulary rows": self.padded_vocab_size}
        sizes |= {"MLP units": self.mlp_width, "shared expert's units": self.shared_width}
        return sizes | ({f"{type(self.mixer).__name__} groups": self.mixer.groups} if self.mixer else {})

    def count(self, block: Block) -> int:
        return sum(block in layer for layer in self.layers)

    @property
    def embedding(self) -> str:
        """Its stored name."""
        return self.names("embedding.word_embeddings.weight").stored[0]

    @property
    def head_dim(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    @property
    def mlp_width(self) -> int:
        return self.config.intermediate_size if self.count("mlp") else 0

    @property
    def expert_width(self) -> int:
        return self.config.moe_intermediate_size if self.experts else 0

    @property
    def chosen_share(self) -> float:
        """Of a layer's experts, those that one token takes."""
        return self.config.num_experts_per_tok / self.experts if self.experts else 0

    @property
    def padded_vocab_size(self) -> int:
        return -(-self.config.vocab_size // _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE

    @property
    def context_length(self) -> int:
        if (rope := self.ropes.get(None)) and rope["rope_type"] == "yarn":
            return int(rope["original_max_position_embeddings"] * rope["factor"])
        return self.config.max_position_embeddings
