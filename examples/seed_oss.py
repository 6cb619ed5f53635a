"""A family of models in one file: Seed-OSS is Llama with biases on Q, K and V. This runs GRPO with it."""

from spmd_rl.grpo import GRPO
from spmd_rl.model.pretrained import Pretrained


class SeedOss(Pretrained):
    model_type, architecture = "seed_oss", "SeedOssForCausalLM"
    vllm_class, vllm_config = "llama:LlamaForCausalLM", {"attention_bias": False, "qkv_bias": True}
    has_qkv_bias = True


if __name__ == "__main__":
    GRPO.main()
