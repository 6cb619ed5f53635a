from spmd_rl.model.pretrained import Pretrained


class Qwen3(Pretrained):
    model_type, architecture, vllm_class = "qwen3", "Qwen3ForCausalLM", "qwen3:Qwen3ForCausalLM"
    has_qk_norm = True
