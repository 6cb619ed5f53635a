# Grade-school mathematics on one node of eight 80 GB GPUs. The tokenizer needs --model.trust-remote-code.
extends: gsm8k
output_dir: runs/moonlight-16b-a3b
model:
  name: moonshotai/Moonlight-16B-A3B-Instruct
  router_replay: true
parallel:
  ep: 8
