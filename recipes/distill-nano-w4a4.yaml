# Nemotron 3 Nano in W4A4 learns from its unquantized self, on four nodes of eight 80 GB GPUs.
extends: distill-w4a4
output_dir: runs/distill-nano-w4a4
model:
  name: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
rollout:
  prompts_per_step: 512
  max_new_tokens: 2048
parallel:
  ep: 8
quant:
  spare_attention: true
