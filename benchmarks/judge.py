"""Prints how long steps of 64 samples wait for an async judge that takes a second for each.

.venv/bin/python benchmarks/judge.py
"""

import asyncio
import json
import tempfile
from pathlib import Path

from run import write_model

from spmd_rl import GRPO, GRPOConfig


async def judge(solution_str: str) -> float:
    await asyncio.sleep(1)
    return len(solution_str)


with tempfile.TemporaryDirectory() as scratch:
    write_model(folder := Path(scratch), "tiny")
    given = {"model": {"name": folder, "tokenizer": folder / "words", "random_init": True}, "reward": {"fn": judge}}
    given |= {"data": {"train": [{"prompt": f"w{at}"} for at in range(8)]}}
    given |= {"rollout": {"prompts_per_step": 8, "samples_per_prompt": 8, "max_new_tokens": 4}}
    run = GRPO.train(GRPOConfig(steps=3, output_dir=folder / "run", **given))
    for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        print(f"step {line['step']} waited {line['time/reward']:.2f} s")
