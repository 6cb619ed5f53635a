# GRPO as first published: a mean over sequences, and a k3 penalty for leaving the starting model.
extends: gsm8k
output_dir: runs/grpo-kl
loss:
  average: sequence
  kl_coef: 0.04
