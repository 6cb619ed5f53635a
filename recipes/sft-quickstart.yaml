# SmolLM2-135M-Instruct learns one way to state a sum, in about a minute on two CPU cores.
steps: 6
data:
  train: addition
  val: addition
train:
  batch_size: 16
optim:
  lr: 5e-5
