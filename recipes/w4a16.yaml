# GRPO on the policy as it will be served: NVFP4 weights, and activations as they are.
extends: gsm8k
output_dir: runs/w4a16
quant:
  format: nvfp4-w4a16
