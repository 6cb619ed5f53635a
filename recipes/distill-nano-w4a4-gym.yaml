# The same on episodes of a NeMo Gym resources server, which you start. Pass its rows as --data.train.
extends: distill-nano-w4a4
output_dir: runs/distill-nano-w4a4-gym
data:
  train: null
  val: null
env:
  gym: http://127.0.0.1:8000
