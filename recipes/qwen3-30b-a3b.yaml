# Grade-school mathematics on four nodes of eight 80 GB GPUs. Each node holds the experts once, for the trainer and
# for its eight engines alike, so all weights are shared and no token leaves a node.
extends: gsm8k
output_dir: runs/qwen3-30b-a3b
model:
  name: Qwen/Qwen3-30B-A3B
data:
  thinking: false
rollout:
  prompts_per_step: 256
  max_new_tokens: 1024
parallel:
  ep: 8
checkpoint:
  every: 20
  best: val/reward
