# Grade-school mathematics on 64 GPUs of 80 GB, with an adapter on shared weights. The FP8 files are read as bf16.
extends: gsm8k
output_dir: runs/deepseek-v3
model:
  name: deepseek-ai/DeepSeek-V3-0324
  router_replay: true
lora:
  rank: 32
  targets: [self_attn, shared_experts]
optim:
  lr: 1e-5
parallel:
  ep: 64
