# The settings of open-r1's GRPO demo for Qwen2.5-1.5B-Instruct (commit 031ec05), with TRL's defaults of that time.
epochs: 1
seed: 42
output_dir: runs/open-r1-demo
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: AI-MO/NuminaMath-TIR@train
  val: AI-MO/NuminaMath-TIR@test
  max_prompt_tokens: 512
  system_prompt: Work the problem out within <think> and </think>, and then give the result within <answer> and </answer>.
reward:
  fn: [math, "spmd_rl.rewards.formats:think_then_answer"]
rollout:
  prompts_per_step: 112  # 7 GPUs x 2 samples x 16 micro-batches / 2 generations
  samples_per_prompt: 2
  max_new_tokens: 1024
  temperature: 0.9
loss:
  kl_coef: 0.04
  average: sequence
optim:
  lr: 2e-5
  decay: cosine
  warmup_share: 0.1
val:
  every: 100
log:
  wandb: open-r1
hub:
  push: Qwen2.5-1.5B-Open-R1-GRPO
