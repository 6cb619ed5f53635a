# Grade-school mathematics, for one 80 GB GPU or more.
steps: 200
output_dir: runs/gsm8k
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: openai/gsm8k:main@train
  val: openai/gsm8k:main@test
  system_prompt: Reason step by step, and put your final answer within \boxed{}.
optim:
  warmup_updates: 10
val:
  every: 20
  temperature: 0
