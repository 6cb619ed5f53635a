# SmolLM2-135M-Instruct in W4A4 recovers its own unquantized answers, in a few minutes on two CPU cores.
steps: 8
output_dir: runs/distill-w4a4-quickstart
data:
  train: addition
  val: addition
rollout:
  prompts_per_step: 16
  max_new_tokens: 12
quant:
  format: nvfp4-w4a4
  calibration_rows: 32
optim:
  lr: 2e-5
val:
  samples_per_prompt: 2
