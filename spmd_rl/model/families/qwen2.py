from spmd_rl.model.pretrained import Pretrained


class Qwen2(Pretrained):
    model_type, architecture = "qwen2", "Qwen2ForCausalLM"
    vllm_class, vllm_config = "llama:LlamaForCausalLM", {"qkv_bias": True}
    has_qkv_bias = True
