"""Rewards a model for using eight different tokens, and then the result for using four, in one process."""

import sys

from spmd_rl import GRPO, GRPOConfig

model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
rows = [{"question": f"What is {a} plus {b}?"} for a in range(10) for b in range(10)]
for wanted in (8, 4):
    reward = {"fn": lambda completion_ids, n=wanted: [-abs(len(set(ids)) - n) for ids in completion_ids]}
    given = {"data": {"train": rows}, "reward": reward, "rollout": {"prompts_per_step": 2, "max_new_tokens": 12}}
    config = GRPOConfig(steps=2, model={"name": model}, optim={"lr": 1e-5}, output_dir=f"runs/{wanted}", **given)
    model = GRPO.train(config) / "hf"
