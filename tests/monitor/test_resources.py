"""Times and memory of several ranks."""

import os

import torch

from spmd_rl.monitor.resources import over_ranks

from support import runs, tiny
from support.ranks import on_ranks


def test_the_slowest_and_the_fullest_rank_show():
    first = {"time/step": 5.0, "memory/gpu_peak_gib": 70.0, "gpu/utilization": 0.25}
    second = {"time/step": 6.0, "memory/gpu_peak_gib": 60.0, "gpu/utilization": 0.75, "time/reward": 1.0}
    both = {"time/step": 6.0, "memory/gpu_peak_gib": 70.0, "gpu/utilization": 0.5, "time/reward": 1.0}
    assert over_ranks([first, second]) == both


def train_with_ballast(flags):
    ballast = torch.ones(2**29 if os.environ["RANK"] == "1" else 0)  # 2 GiB
    runs.train(flags)
    del ballast


def test_the_metrics_have_the_memory_of_a_rank_that_is_not_the_first(checkpoint, tmp_path):
    on_ranks(2, train_with_ballast, runs.flags(checkpoint("llama"), tmp_path, "--steps", 1))
    assert tiny.read_lines(tmp_path / "run" / "metrics.jsonl")[0]["memory/host_gib"] > 2.2
