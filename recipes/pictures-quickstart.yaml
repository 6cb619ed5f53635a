# SmolVLM-256M-Instruct learns to count the circles in pictures that the run draws itself.
steps: 8
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: circles
  val: circles
  max_pixels: 262144 # one tile of 512 x 512, which is 64 tokens
reward:
  fn: last_number
rollout:
  prompts_per_step: 6
  samples_per_prompt: 8
  max_new_tokens: 10
optim:
  lr: 1e-5
val:
  samples_per_prompt: 4
