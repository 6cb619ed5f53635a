# Grade-school mathematics on one node of eight 80 GB GPUs: TP 2 x DP 4, with shared weights.
extends: gsm8k
output_dir: runs/llama-3.1-8b
model:
  name: meta-llama/Llama-3.1-8B-Instruct
rollout:
  prompts_per_step: 128
  max_new_tokens: 1024
parallel:
  tp: 2
  sp: true
checkpoint:
  every: 20
  best: val/reward
