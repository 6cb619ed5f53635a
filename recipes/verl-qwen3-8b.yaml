# The settings of verl's GRPO script for Qwen3-8B (commit 2bda031), on the files that it reads. For eight 80 GB GPUs.
epochs: 15
updates_per_step: 4  # 1,024 prompts in mini-batches of 256
output_dir: runs/verl-qwen3-8b
model:
  name: Qwen/Qwen3-8B
data:
  train: ~/data/gsm8k/train.parquet
  val: ~/data/gsm8k/test.parquet
  max_prompt_tokens: 512
rollout:
  prompts_per_step: 1024
  samples_per_prompt: 5
  max_new_tokens: 1024
loss:
  kl_coef: 0.001
  dual_clip: 3
optim:
  weight_decay: 0.01
parallel:
  tp: 2
val:
  every: 5
  temperature: 0
checkpoint:
  every: 20
log:
  wandb: verl_grpo_example_gsm8k
  name: qwen3_8b_function_rm
