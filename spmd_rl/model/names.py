"""From Megatron's name of a weight to its names in Hugging Face's files and in vLLM."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

HEAD, SCORE = "lm_head.weight", "score.weight"

type Split = Literal["none", "rows", "columns", "gate_up", "fused"]


@dataclass(frozen=True)
class Names:
    """One weight of the trainer."""

    split: Split  # how it is put together, and cut for tensor parallelism
    served: str  # vLLM's
    stored: tuple[str, ...]  # the tensors that it fuses; an expert's have {} for its number
    sections: tuple[tuple[int, ...], ...] = ()  # the runs of rows in each of those, if a rank has a share of each run
    groups: int = 0  # if those shares are not a rank's, but each of this many groups'
    derive: Callable[[Tensor], Tensor] | None = None  # if vLLM holds a function of it


@dataclass(frozen=True)
class Paths:
    """Where a library keeps the modules around the blocks."""

    trunk: str = "model"
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    first_norm: str = "input_layernorm"  # before a layer's attention or mixer
    attention: str = "self_attn"
    mixer: str = "mixer"
    second_norm: str = "post_attention_layernorm"  # before its MLP or experts
    mlp: str = "mlp"
    after_first: str = "post_attention_layernorm"  # for a model with a norm after each block too
    after_second: str = "post_feedforward_layernorm"


def module(split: Split, served: str, *stored: str, leaf: str = "weight") -> Names:
    """A module's weight. Without `stored` modules, the files name it as vLLM does."""
    return Names(split, f"{served}.{leaf}", tuple(f"{name}.{leaf}" for name in stored or [served]))


def experts(split: Split, served: str, *stored: str) -> Names:
    return Names(split, f"experts.routed_experts.{served}_weight", tuple(f"experts.{{}}.{x}.weight" for x in stored))


def fused(served: str, stored: Mapping[str, tuple[int, ...]], groups: int = 0, leaf: str = "weight") -> Names:
    """`stored` has each module's runs of rows."""
    return replace(module("fused", served, *stored, leaf=leaf), sections=tuple(stored.values()), groups=groups)


def shared_expert(path: str) -> dict[str, Names]:
    first = module("gate_up", f"{path}.gate_up_proj", f"{path}.gate_proj", f"{path}.up_proj")
    second = module("columns", f"{path}.down_proj")
    return {"mlp.shared_experts.linear_fc1.weight": first, "mlp.shared_experts.linear_fc2.weight": second}


TRANSFORMER_PARTS = {
    "self_attention.linear_proj.weight": module("columns", "o_proj"),
    "self_attention.q_layernorm.weight": module("none", "q_norm"),
    "self_attention.k_layernorm.weight": module("none", "k_norm"),
    "mlp.linear_fc1.weight": module("gate_up", "gate_up_proj", "gate_proj", "up_proj"),
    "mlp.linear_fc2.weight": module("columns", "down_proj"),
    "mlp.router.weight": module("none", "gate"),
    "mlp.router.expert_bias": module("none", "gate", leaf="e_score_correction_bias"),
    "mlp.experts.linear_fc1.weight": experts("gate_up", "w13", "gate_proj", "up_proj"),
    "mlp.experts.linear_fc2.weight": experts("columns", "w2", "down_proj"),
}
_FIELDS = {  # of `Paths`, by Megatron's names within a layer
    "input_layernorm": "first_norm",
    "self_attention": "attention",
    "mixer": "mixer",
    "first_output_norm": "after_first",
    "pre_mlp_layernorm": "second_norm",
    "mlp": "mlp",
    "second_output_norm": "after_second",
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
        case [_, _, number, part]:
            owner, _, rest = part.partition(".")
            return within(_FIELDS[owner], norm if rest == "weight" else parts[part], f"layers.{number}.")
    raise KeyError(ours)
