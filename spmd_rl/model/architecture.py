"""What a family declares. The values here are a plain transformer's, and a family overrides what differs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from transformers import PreTrainedConfig

from spmd_rl.model.mamba import Mamba
from spmd_rl.model.names import TRANSFORMER_PARTS, Names, Paths, names_of

KV_BLOCK_TOKENS = 16
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_SOFT_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")
_VOCAB_MULTIPLE = 64  # vLLM's padding, which the trainer must copy in order to share the embeddings

type Block = Literal["attention", "mamba", "mlp", "moe"]


@dataclass(frozen=True)
class Architecture:
    config: PreTrainedConfig

    model_type: ClassVar[str]  # as in config.json
    architecture: ClassVar[str]  # likewise
    vllm_class: ClassVar[str]  # as MODULE:CLASS, within vllm.model_executor.models
    vllm_config: ClassVar[dict[str, Any]] = {}  # what that class needs changed in the configuration
    activation: ClassVar[Literal["swiglu", "relu2"]] = "swiglu"
    has_qkv_bias: ClassVar[bool] = False
    has_qk_norm: ClassVar[bool] = False
    shares_prompts: ClassVar[bool] = True  # whether a group's samples can all go on from one copy of their prompt
    without_context_parallelism: ClassVar[str | None] = None  # the layers that cannot have it
    beyond_peft: ClassVar[tuple[str, ...]] = ()  # the modules whose adapters PEFT does not load
    gpu_packages: ClassVar[tuple[str, ...]] = ()
    stored_paths: ClassVar[Paths] = Paths()  # in Hugging Face's files
    served_paths: ClassVar[Paths] = Paths()  # in vLLM
    former_names: ClassVar[dict[str, str]] = {}  # of stored weights, and today's

    @property
    def layers(self) -> list[tuple[Block, ...]]:
        return [("attention", "moe" if self.experts else "mlp")] * self.config.num_hidden_layers

    @property
    def parts(self) -> dict[str, Names]:
        """The weights within a layer's blocks, by Megatron's names."""
        return TRANSFORMER_PARTS

    @property
    def norm_eps(self) -> float:
        return self.config.rms_norm_eps

    @property
    def rope(self) -> dict[str, Any] | None:
        return self.config.rope_parameters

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
    def mamba(self) -> Mamba | None:
        return None

    @property
    def megatron_settings(self) -> dict[str, Any]:
        """Further fields of Megatron's `TransformerConfig`, such as how the router chooses."""
        return {}

    def cache_bytes(self, tp: int, item: int) -> tuple[int, int]:
        """The engine's bytes for each token, and for each sequence whatever its length, at `item` bytes a value."""
        token = self.count("attention") * 2 * self.config.num_key_value_heads * self.head_dim // tp * item
        return token, 2 * KV_BLOCK_TOKENS * token  # a sample may waste part of a block, and repeats its prompt's last

    def split_sizes(self) -> dict[str, int]:
        """What tensor parallelism must divide."""
        sizes = {"key/value heads": self.config.num_key_value_heads, "padded vocabulary rows": self.padded_vocab_size}
        return sizes | {"MLP units": self.mlp_width, "shared expert's units": self.shared_width}

    def unsupported(self) -> Iterator[str]:
        """What the configuration asks for that we would compute wrongly."""
        config = self.config
        if config.architectures != [self.architecture]:
            yield f"the architecture {config.architectures}"
        if getattr(config, "quantization_config", None):
            yield "quantized weights"
        window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
        if "sliding_attention" in kinds if kinds else window:
            yield "sliding-window attention"
        biases = () if self.has_qkv_bias else ("attention_bias", "mlp_bias")
        yield from (name for name in (*_SOFT_CAPS, *biases) if getattr(config, name, None))
        if self.rope and self.rope["rope_type"] not in _ROPE_TYPES:
            yield f"RoPE of type {self.rope['rope_type']!r}"
        if self.rope and self.rope.get("partial_rotary_factor", 1) != 1:
            yield "partial_rotary_factor"
        if self.activation == "swiglu" and config.hidden_act != "silu":
            yield f"the activation {config.hidden_act!r}"

    # The rest follows from the above.

    def names(self, ours: str) -> Names:
        """Of the weight that has this name in Megatron."""
        return names_of(ours, self.parts, self.stored_paths, self.served_paths)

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
    def padded_vocab_size(self) -> int:
        return -(-self.config.vocab_size // _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE

    @property
    def context_length(self) -> int:
        if self.rope and self.rope["rope_type"] == "yarn":
            return int(self.rope["original_max_position_embeddings"] * self.rope["factor"])
        return self.config.max_position_embeddings
