from spmd_rl.model.pretrained import Pretrained


class Mistral(Pretrained):
    model_type, architecture, vllm_class = "mistral", "MistralForCausalLM", "mistral:MistralForCausalLM"
    has_windows = True
