"""Tiny checkpoints of every family, with a tokenizer of 61 tokens and a ChatML template."""

import json
import string

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = [*SPECIAL, "ab", *string.ascii_lowercase, *string.digits, *" \n.,?+-=*/<>#BWQA:'"]
BOS, EOS, END_OF_TURN = 1, 2, 4
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>{% endif %}{% endif %}"
)


def _rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


_MOE = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_HYBRID = {
    "model_type": "nemotron_h",
    "layers_block_type": ["mamba", "moe", "mamba", "attention", "mlp", "moe"],
    "hidden_size": 64,
    "intermediate_size": 96,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    **{"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 64},
    **{"n_routed_experts": 8, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64},
    "routed_scaling_factor": 2.5,
    "use_mamba_kernels": False,
}
_QWEN35 = {
    "model_type": "qwen3_5_text",
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 32},
    **_rope("default", partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True),
}
_GEMMA3 = {
    "model_type": "gemma3_text",
    "hidden_size": 96,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 11,
    "query_pre_attn_scalar": 20,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "hidden_size": 96,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 11,
    **{"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 16},
    **{"attention_k_eq_v": True, "num_global_key_value_heads": 2, "global_head_dim": 32},
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,  # so that it bends these small logits
    "use_bidirectional_attention": "vision",
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
_GEMMA4S_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
_SMALL_GEMMA4 = _GEMMA4 | {
    **{
        "num_hidden_layers": 7,
        "layer_types": ["sliding_attention", *_GEMMA4["layer_types"], "sliding_attention", "full_attention"],
    },
    **{"num_attention_heads": 4, "num_key_value_heads": 1, "attention_k_eq_v": False},
    **{"hidden_size_per_layer_input": 48, "vocab_size_per_layer_input": len(VOCABULARY)},
    **{"num_kv_shared_layers": 4, "use_double_wide_mlp": True, "use_bidirectional_attention": None},
}
_GLM = {
    "model_type": "glm4_moe",
    "hidden_size": 64,
    "attention_bias": True,
    "use_qk_norm": True,
    "tie_word_embeddings": False,
    **{"n_routed_experts": 16, "moe_intermediate_size": 32, "routed_scaling_factor": 2.5},
    **{"n_group": 4, "topk_group": 2, "num_experts_per_tok": 6},  # three from a group, which its best two score
}
_LATENT = {
    "model_type": "deepseek_v3",
    "hidden_size": 64,
    "tie_word_embeddings": False,
    "first_k_dense_replace": 1,
    "rms_norm_eps": 1e-3,  # which the latents' norms do not have
    **{"num_key_value_heads": 4, "head_dim": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 16},
    **{"q_lora_rank": 48, "kv_lora_rank": 32},
    **{"n_routed_experts": 16, "moe_intermediate_size": 32, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 6},
}
_DEEPSEEKS_YARN = _rope("yarn", factor=4.0, original_max_position_embeddings=256, mscale=1.0, mscale_all_dim=0.7)
_UNGROUPED = {"n_routed_experts": 8, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_QWENS_TOWER = _TOWER | {
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 4,
    "patch_size": 2,
}
_GEMMAS_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "vision_use_head": False}
_GEMMA4S_TOWER = _TOWER | {
    **{"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8},
    **{"patch_size": 2, "position_embedding_size": 256, "standardize": True},
}
_AS_PUBLISHED_GEMMA4 = {"within": ("gemma4", _GEMMA4S_TOWER), "final_logit_softcapping": 30.0}
MODELS = {
    "qwen3.5": _QWEN35 | {"within": ("qwen3_5", _QWENS_TOWER), "further": "mtp.fc.weight"},
    "qwen3.5-text": _QWEN35,
    "qwen3.5-wide-heads": _QWEN35  # those of the 2B
    | {
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "qwen3.5-moe": _QWEN35
    | _MOE
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 32, "tie_word_embeddings": False}
    | {"within": ("qwen3_5_moe", _QWENS_TOWER), "further": "mtp.layers.0.mlp.experts.down_proj", "is_stacked": True},
    "gemma3": _GEMMA3,
    "gemma3-vision": _GEMMA3 | {"within": ("gemma3", _GEMMAS_TOWER)},
    "gemma4": _GEMMA4,
    "gemma4-moe": _GEMMA4 | _GEMMA4S_EXPERTS,
    "gemma4-small": _SMALL_GEMMA4,
    "gemma4-small-vision": _SMALL_GEMMA4
    | _AS_PUBLISHED_GEMMA4
    | {"further": "model.language_model.layers.6.self_attn.k_proj.weight"},
    "gemma4-vision": _GEMMA4 | _AS_PUBLISHED_GEMMA4,
    "gemma4-moe-vision": _GEMMA4 | _GEMMA4S_EXPERTS | _AS_PUBLISHED_GEMMA4,
    "glm": _GLM | {"further": "model.layers.2.eh_proj.weight"},
    "deepseek": _LATENT | _DEEPSEEKS_YARN | {"further": "model.layers.2.eh_proj.weight"},
    "moonlight": _LATENT | _UNGROUPED | {"q_lora_rank": None, "n_shared_experts": 2},
    "glm-flash": _LATENT | _UNGROUPED | {"model_type": "glm4_moe_lite", "v_head_dim": 32},
    "gpt-oss": {"model_type": "gpt_oss", "hidden_size": 64, "intermediate_size": 64, "tie_word_embeddings": False}
    | {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 11}
    | _rope("yarn", factor=4.0, original_max_position_embeddings=256, beta_fast=32.0, beta_slow=1.0, truncate=False),
    "mistral-window": {"model_type": "mistral", "sliding_window": 11},
    "hybrid": _HYBRID,
    "hybrid-dense": _HYBRID | {"layers_block_type": ["mamba", "mlp", "attention", "mamba"]},
    "hybrid-bf16": _HYBRID | {"dtype": "bfloat16"},
    "deep": {"model_type": "qwen3", "hidden_size": 64, "num_hidden_layers": 5},
    "moe": _MOE | {"hidden_size": 64, "norm_topk_prob": True, "tie_word_embeddings": False},
    "moe-unnormalized": _MOE | {"hidden_size": 64},
    "moe-bf16": _MOE | {"norm_topk_prob": True, "dtype": "bfloat16"},
    "mistral": {"model_type": "mistral", "sliding_window": None, "tie_word_embeddings": False},
    "seed-oss": {"model_type": "seed_oss", "attention_dropout": 0.0, "residual_dropout": 0.0},  # none of our families
    "llama": {"model_type": "llama", "tie_word_embeddings": False},
    "llama3": {"model_type": "llama"}
    | _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    "llama-linear": {"model_type": "llama"} | _rope("linear", factor=2.0),
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": False},
    "qwen3": {"model_type": "qwen3", "hidden_size": 96},
    "qwen3-yarn": {"model_type": "qwen3"} | _rope("yarn", factor=4.0, original_max_position_embeddings=256),
    "llama-narrow": {"model_type": "llama", "hidden_size": 32, "head_dim": 8, "num_key_value_heads": 4},
    "qwen3-wide-heads": {"model_type": "qwen3", "head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 8},
    "llama-padded": {"model_type": "llama", "pad_token_id": 7},
    "qwen3-bf16": {"model_type": "qwen3", "dtype": "bfloat16"},
}
_COMMON = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "dtype": "float32",
}


def write_tokenizer(folder, template=CHATML):
    """It adds a BOS of its own, pads with its EOS, and merges `a` `b` into `ab`."""
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(VOCABULARY)}, [("a", "b")], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    backend.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


def vary_gemma4(model):
    """Its attention has no scale but the keys' norm, and its other scales and constants are 1 or 0 at first."""
    for key, tensor in model.state_dict().items():
        if key.endswith("k_norm.weight"):
            tensor *= len(tensor) ** -0.5
        elif key.endswith(("layer_scalar", "router.scale", "per_expert_scale", "std_scale", "std_bias")):
            tensor.uniform_(0.6, 1.4)
        elif key.endswith(("put_min", "put_max")):
            tensor.fill_(-0.8 if key.endswith("min") else 0.8)
        elif key.endswith("router.proj.weight"):
            tensor *= tensor.shape[1] ** 0.5


def write_model(name, folder, **changes):
    """Default initialization hides mistakes: norms are 1, biases 0, and attention is almost uniform."""
    torch.manual_seed(0)
    settings = _COMMON | MODELS[name] | changes
    within, further, is_stacked = (settings.pop(key, None) for key in ("within", "further", "is_stacked"))
    up_from_latents = settings.pop("up_from_latents", None)
    config, usual_norm = (
        AutoConfig.for_model(**settings),
        float(not settings["model_type"].startswith(("qwen3_5", "gemma3"))),
    )
    if within:
        parts = {"text_config": config, "vision_config": within[1], "tie_word_embeddings": config.tie_word_embeddings}
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(within[0], **parts))
    else:
        model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            parameter.normal_(*((1.0 if "attn.norm" in key else usual_norm, 0.2) if "norm" in key else (0.0, 0.1)))
            if key.endswith((".A_log", ".dt_bias", ".D", "conv1d.weight")):  # a state that lasts, and counts
                parameter.normal_({"A_log": -2.0, "dt_bias": -0.5}.get(key.rpartition(".")[2], 0.0), 0.7)
            if up_from_latents and key.endswith(("_b_proj.weight", "o_proj.weight")):
                parameter.normal_(0.0, up_from_latents)
            if key.endswith((".sinks", ".gate_up_proj_bias")):  # so that some units are clamped
                parameter.normal_(0.0, 2.0 if key.endswith("sinks") else 4.0)
            parameter.copy_(parameter.to(config.dtype or parameter.dtype))  # also a router that is stored in fp32
        for key, buffer in model.named_buffers():
            if key.endswith("e_score_correction_bias"):
                buffer.normal_(0.0, 0.1)
        if settings["model_type"] == "gemma4_text":
            vary_gemma4(model)
    model.save_pretrained(folder, save_original_format=not is_stacked)
    if further:  # a head that transformers has no place for
        file = folder / "model.safetensors"
        save_file(load_file(file) | {further: torch.randn(8, 4, 4)}, file, {"format": "pt"})
    if within:
        (folder / "preprocessor_config.json").write_text("{}")
    write_tokenizer(folder)
    return folder


def write_talker(folder, texts, whole=()):
    """A Qwen3 that can write any text. Its merges come from `texts`, and each of the `whole` is a single token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        texts,
        trainers.BpeTrainer(vocab_size=1000, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False),
    )
    backend.add_tokens(list(whole))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "head_dim": 16, "max_position_embeddings": 8192}
    AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **_COMMON | sizes)).save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
