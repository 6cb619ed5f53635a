# Grade-school mathematics on one node of eight 80 GB GPUs, with an adapter on shared weights.
extends: gsm8k
output_dir: runs/glm-4.7-flash
model:
  name: zai-org/GLM-4.7-Flash
  router_replay: true
data:
  thinking: false
rollout:
  max_new_tokens: 1024
lora:
  rank: 32
  targets: [self_attn, shared_experts]
optim:
  lr: 1e-5
parallel:
  ep: 8
