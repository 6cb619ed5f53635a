# For a generator that rounds differently: drop whole sequences on which it strays, keep some entropy, and clip twice.
extends: gsm8k
output_dir: runs/masked-importance
loss:
  importance_level: sequence
  importance_mode: mask
  importance_floor: 0.2
  importance_cap: 5
  dual_clip: 3
  entropy_coef: 1e-3
  kl_coef: 1e-3
  kl_estimator: k2
