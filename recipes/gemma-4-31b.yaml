# Grade-school mathematics on one node of eight 80 GB GPUs, with an adapter on shared weights.
extends: gsm8k
output_dir: runs/gemma-4-31b
model:
  name: google/gemma-4-31B-it
rollout:
  max_new_tokens: 1024
lora:
  rank: 32
optim:
  lr: 1e-5
parallel:
  tp: 2
