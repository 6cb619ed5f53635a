# The quick start with an adapter, which wants a higher rate than all the weights do.
extends: quickstart
steps: 20
lora:
  rank: 32
optim:
  lr: 2e-4
