"""vLLM's class of a model, changed where it would hold a weight otherwise than the trainer and the files do."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import QKVParallelLinear

from spmd_rl.model.architecture import Architecture

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.models.gemma4 import Gemma4Model, Gemma4Router


def served_class(model: Architecture) -> type:
    """The changes are part of the constructor, right after which vLLM notes the weights' shapes for reloading."""
    vllms_class = resolve_name(_full_name(model.vllm_class))
    key_layers = [layer for layer in model.layers_with("attention") if model.attention_in(layer).has_keys_as_values]
    if not (key_layers or model.has_layer_scalars or model.has_experts_beside_mlp):
        return vllms_class

    def build(served: torch.nn.Module, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        vllms_class.__init__(served, vllm_config=vllm_config, prefix=prefix)
        trunk: Gemma4Model = served.get_submodule(model.served_paths.trunk)
        for layer in key_layers:
            _project_keys_once(trunk, layer)
        for decoder_layer in trunk.layers:
            if model.has_layer_scalars:  # as a buffer, it would be neither shared nor checked
                decoder_layer.layer_scalar = torch.nn.Parameter(decoder_layer.layer_scalar, requires_grad=False)
            if model.has_experts_beside_mlp and model.experts:
                _unregister_constant(decoder_layer.router)

    return type(vllms_class.__name__, (vllms_class,), {"__init__": build})


def _full_name(vllm_class: str) -> str:
    if vllm_class.startswith("vllm."):
        return vllm_class
    return f"vllm.model_executor.models.{vllm_class}"


def _project_keys_once(trunk: Gemma4Model, layer: int) -> None:
    """vLLM would load the keys' rows a second time as the values'. We repeat the product's result instead."""
    block = trunk.layers[layer].self_attn
    usual = block.qkv_proj
    sizes = (usual.hidden_size, usual.head_size, usual.total_num_heads, usual.total_num_kv_heads)
    block.qkv_proj = QKVParallelLinear(*sizes, bias=False, prefix=usual.prefix, v_head_size=0)
    block.qkv_proj.register_forward_hook(_repeat_keys)
    path = f"layers.{layer}.self_attn"
    trunk.hf_to_vllm_mapper.orig_to_new_stacked[f"{path}.k_proj."] = (f"{path}.qkv_proj.", "k")


def _unregister_constant(router: Gemma4Router) -> None:
    """vLLM's reloading would wait for this buffer as for a weight. As a number on the host, it also outlasts sleep."""
    root = router.root_size.cpu()
    del router.root_size
    router.root_size = root


def _repeat_keys(projection: QKVParallelLinear, _inputs: object, result: tuple[Tensor, None]) -> tuple[Tensor, None]:
    mixed, _bias = result
    keys = mixed[:, projection.num_heads * projection.head_size :]
    return torch.cat([mixed, keys], 1), None
