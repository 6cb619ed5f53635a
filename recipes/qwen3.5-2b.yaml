# Grade-school mathematics on one 80 GB GPU or more.
extends: gsm8k
output_dir: runs/qwen3.5-2b
model:
  name: Qwen/Qwen3.5-2B
data:
  thinking: false
