"""From Megatron's name of a weight to its names in Hugging Face's files and in vLLM."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

HEAD = "lm_head.weight"

type Split = Literal["none", "rows", "columns", "qkv", "gate_up", "mamba_in", "mamba_conv"]


@dataclass(frozen=True)
class Names:
    """One weight of the trainer."""

    split: Split  # how it is put together, and cut for tensor parallelism
    served: str  # vLLM's
    stored: tuple[str, ...]  # the tensors that it fuses; an expert's have {} for its number
    sections: tuple[int, ...] = ()  # the rows of a stored tensor, if each rank has a share of several runs of them
    derive: Callable[[Tensor], Tensor] | None = None  # if vLLM holds a function of it


@dataclass(frozen=True)
class Paths:
    """Where a library keeps the modules around the blocks."""

    trunk: str = "model"
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    first_norm: str = "input_layernorm"  # before a layer's attention or mixer
    first_block: str = "self_attn"
    second_norm: str = "post_attention_layernorm"  # before its MLP or experts
    second_block: str = "mlp"


def module(split: Split, served: str, *stored: str, leaf: str = "weight") -> Names:
    """A module's weight. Without `stored` modules, the files name it as vLLM does."""
    return Names(split, f"{served}.{leaf}", tuple(f"{name}.{leaf}" for name in stored or [served]))


def experts(split: Split, served: str, *stored: str) -> Names:
    return Names(split, f"experts.routed_experts.{served}_weight", tuple(f"experts.{{}}.{x}.weight" for x in stored))


TRANSFORMER_PARTS = {
    "self_attention.linear_qkv.weight": module("qkv", "qkv_proj", "q_proj", "k_proj", "v_proj"),
    "self_attention.linear_qkv.bias": module("qkv", "qkv_proj", "q_proj", "k_proj", "v_proj", leaf="bias"),
    "self_attention.linear_proj.weight": module("columns", "o_proj"),
    "self_attention.q_layernorm.weight": module("none", "q_norm"),
    "self_attention.k_layernorm.weight": module("none", "k_norm"),
    "mlp.linear_fc1.weight": module("gate_up", "gate_up_proj", "gate_proj", "up_proj"),
    "mlp.linear_fc2.weight": module("columns", "down_proj"),
    "mlp.router.weight": module("none", "gate"),
    "mlp.experts.linear_fc1.weight": experts("gate_up", "w13", "gate_proj", "up_proj"),
    "mlp.experts.linear_fc2.weight": experts("columns", "w2", "down_proj"),
}


def names_of(ours: str, parts: dict[str, Names], stored: Paths, served: Paths) -> Names:
    def within(field: str, names: Names, layer: str = "") -> Names:
        theirs, vllms = (f"{paths.trunk}.{layer}{getattr(paths, field)}." for paths in (stored, served))
        return replace(names, served=vllms + names.served, stored=tuple(theirs + name for name in names.stored))

    norm = Names("none", "weight", ("weight",))
    match ours.split(".", 3):
        case ["output_layer", _]:
            return Names("rows", HEAD, (HEAD,))
        case ["embedding", *_]:
            return within("embedding", replace(norm, split="rows"))
        case ["decoder", "final_layernorm", _]:
            return within("final_norm", norm)
        case [_, _, number, "input_layernorm.weight" | "pre_mlp_layernorm.weight" as part]:
            return within("first_norm" if part.startswith("input") else "second_norm", norm, f"layers.{number}.")
        case [_, _, number, part]:
            block = "second_block" if part.startswith("mlp.") else "first_block"
            return within(block, parts[part], f"layers.{number}.")
    raise KeyError(ours)
