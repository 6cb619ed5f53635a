# RLOO: REINFORCE with each sample's baseline taken from the others of its group.
extends: gsm8k
output_dir: runs/rloo
advantage:
  baseline: leave-one-out
  scale: none
loss:
  average: constant
