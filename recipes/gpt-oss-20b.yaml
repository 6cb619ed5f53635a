# Grade-school mathematics on one node of eight 80 GB GPUs, which hold the experts once, with shared weights.
extends: gsm8k
output_dir: runs/gpt-oss-20b
model:
  name: openai/gpt-oss-20b
  router_replay: true
rollout:
  prompts_per_step: 128
  max_new_tokens: 1024
parallel:
  ep: 8
