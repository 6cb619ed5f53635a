# SmolLM2-135M-Instruct learns to answer as its larger sibling does, in a few minutes on two CPU cores.
steps: 6
teacher:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: addition
  val: addition
rollout:
  prompts_per_step: 16
  max_new_tokens: 12
optim:
  lr: 2e-5
