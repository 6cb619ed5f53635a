# Nemotron 3 Nano on four nodes of eight 80 GB GPUs. Attention and the layer before it are sensitive, and stay bf16.
extends: qwen3-30b-a3b
output_dir: runs/nano-w4a16
model:
  name: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
quant:
  format: nvfp4-w4a16
  spare_attention: true
