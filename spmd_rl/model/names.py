"""From Megatron's name of a weight to its names in Hugging Face's files and in vLLM."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

HEAD = "lm_head.weight"
SCORE = "score.weight"  # Hugging Face's name for a head of one row

type Split = Literal["none", "rows", "columns", "gate_up", "fused"]


@dataclass(frozen=True)
class Names:
    """What one weight of the trainer is called elsewhere, and how it is made of the stored tensors."""

    split: Split  # how it is put together, and cut for tensor parallelism
    served: str  # vLLM's
    stored: tuple[str, ...]  # the tensors that it fuses; an expert's have {} for its number
    sections: tuple[tuple[int, ...], ...] = ()  # the runs of rows in each of those, if a rank has a share of each run
    groups: int = 0  # if those shares are not a rank's, but each of this many groups'
    derive: Callable[[Tensor], Tensor] | None = None  # if vLLM holds a function of it

    def sections_for(self, rows: int) -> tuple[tuple[int, ...], ...]:
        """Return the `sections`. Without any, the stored tensors are equal parts of the weight's `rows`."""
        if self.sections:
            return self.sections
        return tuple((rows // len(self.stored),) for _ in self.stored)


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
    mlp: str = "mlp"  # "" if its parts lie in the layer itself
    after_first: str = "post_attention_layernorm"  # for a model with a norm after each block too
    after_second: str = "post_feedforward_layernorm"


def last_part(name: str) -> str:
    """Return what follows the last dot, as `q_proj` of `model.layers.0.self_attn.q_proj`."""
    return name.rpartition(".")[2]


def module(split: Split, served: str, *stored: str, leaf: str = "weight") -> Names:
    """Name a module's weight. Without `stored` modules, the files name it as vLLM does."""
    if not stored:
        stored = (served,)
    return Names(split, f"{served}.{leaf}", tuple(f"{name}.{leaf}" for name in stored))


def experts(split: Split, served: str, *stored: str) -> Names:
    """Name the stacked weight of a layer's routed experts."""
    stored_names = tuple(f"experts.{{}}.{name}.weight" for name in stored)
    return Names(split, f"experts.routed_experts.{served}_weight", stored_names)


def fused(served: str, stored: Mapping[str, tuple[int, ...]], groups: int = 0, leaf: str = "weight") -> Names:
    """Name a weight that fuses modules of different sizes. `stored` has each module's runs of rows."""
    return replace(module("fused", served, *stored, leaf=leaf), sections=tuple(stored.values()), groups=groups)


def shared_expert(path: str) -> dict[str, Names]:
    """Name the two weights of a shared expert that lies at this path within the MLP."""
    gate_up = module("gate_up", f"{path}.gate_up_proj", f"{path}.gate_proj", f"{path}.up_proj")
    down = module("columns", f"{path}.down_proj")
    return {"mlp.shared_experts.linear_fc1.weight": gate_up, "mlp.shared_experts.linear_fc2.weight": down}


TRANSFORMER_PARTS = {
    "mlp.linear_fc1.weight": module("gate_up", "gate_up_proj", "gate_proj", "up_proj"),
    "mlp.linear_fc2.weight": module("columns", "down_proj"),
    "mlp.router.weight": module("none", "gate"),
    "mlp.router.expert_bias": module("none", "gate", leaf="e_score_correction_bias"),
    "mlp.experts.linear_fc1.weight": experts("gate_up", "w13", "gate_proj", "up_proj"),
    "mlp.experts.linear_fc2.weight": experts("columns", "w2", "down_proj"),
}
_PATH_FIELDS = {  # the fields of `Paths`, by Megatron's names within a layer; None for the layer itself
    "input_layernorm": "first_norm",
    "self_attention": "attention",
    "mixer": "mixer",
    "first_output_norm": "after_first",
    "pre_mlp_layernorm": "second_norm",
    "mlp": "mlp",
    "second_output_norm": "after_second",
    "per_layer_input": None,
    "layer_scalar": None,
}


def names_of(megatron_name: str, parts: dict[str, Names], stored: Paths, served: Paths) -> Names:
    """Return the full names of one of Megatron's weights. `parts` has those within a layer's modules."""

    def path_in(paths: Paths, field: str | None, layer: str) -> str:
        owner = getattr(paths, field) if field else ""
        return f"{paths.trunk}.{layer}{owner}".removesuffix(".") + "."

    def under(field: str | None, names: Names, layer: str = "") -> Names:
        """Put the path that this field of `Paths` gives before each name."""
        stored_path = path_in(stored, field, layer)
        served_path = path_in(served, field, layer)
        stored_names = tuple(stored_path + name for name in names.stored)
        return replace(names, served=served_path + names.served, stored=stored_names)

    norm = Names("none", "weight", ("weight",))
    match megatron_name.split(".", 3):
        case ["output_layer", _]:
            return Names("rows", HEAD, (HEAD,))
        case ["embedding", *_]:
            return under("embedding", Names("rows", "weight", ("weight",)))
        case ["per_layer_embedding", *_]:
            return under(None, parts[megatron_name])
        case ["decoder", "final_layernorm", _]:
            return under("final_norm", norm)
        case [_, _, number, part]:  # decoder.layers.NUMBER.PART
            owner, _, rest = part.partition(".")
            names = norm if rest == "weight" else parts[part]
            return under(_PATH_FIELDS[owner], names, f"layers.{number}.")
    raise KeyError(megatron_name)
