# Grade-school mathematics on one GPU or more.
extends: gsm8k
output_dir: runs/gemma-3-1b
model:
  name: google/gemma-3-1b-it
