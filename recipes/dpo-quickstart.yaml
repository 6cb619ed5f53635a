# SmolLM2-135M-Instruct learns to prefer right sums to wrong ones, in a few minutes on two CPU cores.
steps: 12
data:
  train: addition
  val: addition
train:
  batch_size: 16
optim:
  lr: 1e-5
