# A model with NVFP4 weights and activations learns from its unquantized self, on one 80 GB GPU or more.
steps: 200
output_dir: runs/distill-w4a4
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: openai/gsm8k:main@train
  val: openai/gsm8k:main@test
quant:
  format: nvfp4-w4a4
val:
  every: 20
