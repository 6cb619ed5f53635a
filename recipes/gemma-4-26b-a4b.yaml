# Grade-school mathematics on one node of eight 80 GB GPUs, with an adapter on shared weights.
extends: gsm8k
output_dir: runs/gemma-4-26b-a4b
model:
  name: google/gemma-4-26B-A4B-it
  router_replay: true
rollout:
  max_new_tokens: 1024
lora:
  rank: 32
optim:
  lr: 1e-5
parallel:
  ep: 8
