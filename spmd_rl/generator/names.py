"""From Megatron's names of weights to vLLM's."""

from typing import Any

_COMMON = {
    "embedding.word_embeddings": "model.embed_tokens",
    "output_layer": "lm_head",
    "decoder.layers": "model.layers",
    "linear_qkv": "qkv_proj",
    "linear_proj": "o_proj",
    "router": "gate",
    ".experts.linear_fc1.weight": ".experts.routed_experts.w13_weight",
    ".experts.linear_fc2.weight": ".experts.routed_experts.w2_weight",
    "linear_fc2": "down_proj",
}
_TRANSFORMER = {
    "decoder.final_layernorm": "model.norm",
    "self_attention": "self_attn",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "linear_fc1": "gate_up_proj",
}
_HYBRID = {
    "decoder.final_layernorm": "model.norm_f",
    "input_layernorm": "norm",
    "pre_mlp_layernorm": "norm",
    "self_attention": "mixer",
    "mlp": "mixer",
    "linear_fc1": "up_proj",
    "conv1d_": "conv1d.",
    "A_log": "A",
    "expert_bias": "e_score_correction_bias",
}


def vllm_name(name: str, model: Any) -> str:
    for ours, theirs in (_COMMON | (_HYBRID if model.config.model_type == "nemotron_h" else _TRANSFORMER)).items():
        name = name.replace(ours, theirs)
    return name
