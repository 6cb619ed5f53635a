# Grade-school mathematics on one GPU or more, with an adapter on shared weights.
extends: gsm8k
output_dir: runs/gemma-4-e2b
model:
  name: google/gemma-4-E2B-it
lora:
  rank: 32
optim:
  lr: 1e-5
