# DAPO: a higher upper clip, dynamic sampling, and a penalty and a filter for overlong completions.
extends: gsm8k
output_dir: runs/dapo
updates_per_step: 2
advantage:
  sampling_rounds: 4
overlong:
  buffer: 128
  filter: true
loss:
  clip_high: 0.28
  dual_clip: 10
