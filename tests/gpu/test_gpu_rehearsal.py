"""A rehearsal's peak against that of real ranks, at the size of a real model."""

import json
import subprocess

import pytest

import spmd_rl
from spmd_rl.run import loop

from support import tiny
from support.benchmark import benchmark
from support.ranks import GPUS, on_gpu, on_gpus

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
GIB = 2**30
# Few tokens, since ranks that share a card take turns at every exchange. The flags give both runs the same plan.
WORKLOAD = benchmark.Workload(prompts=16, samples=8, prompt_tokens=512, new_tokens=16)
SAME_PLAN = ["--memory.kv-cache-gib", "4", "--train.micro-batch-tokens", "4096"]


def train(flags):
    loop.save_final_model = lambda *_, **__: None
    spmd_rl.GRPO.train(spmd_rl.GRPO.options(flags))


def card_gib():
    query = ["nvidia-smi", "--id", GPUS[0], "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    return int(subprocess.run(query, capture_output=True, check=True).stdout) / 1024


@pytest.mark.parametrize(("shape", "split"), [("qwen3-1.7b", "tp"), ("moe-2b", "ep")])
def test_a_rehearsals_peak_is_within_a_tenth_of_a_real_ranks(tmp_path, shape, split):
    """The driver counts the whole card, so ranks that share one are taken to have half of its peak each."""
    if card_gib() < 75:
        pytest.skip("needs a GPU of 80 GB")
    _, *flags = benchmark.arguments(WORKLOAD, shape, 2, tmp_path)
    flags += [*SAME_PLAN, f"--parallel.{split}", "2"]
    on_gpus(2, train, flags, alone=True)
    ranks_on_a_card = 1 if len(GPUS) > 1 else 2
    real = max(line["memory/gpu_peak_gib"] for line in tiny.read_lines(tmp_path / "run" / "metrics.jsonl"))
    real /= ranks_on_a_card

    rehearsal = ["--rehearse", "--plan.gpus", "2", "--plan.gpu-gib", str(int(card_gib() / ranks_on_a_card) - 1)]
    if ranks_on_a_card == 2:  # the mean of two ranks has a fair share of the tokens
        rehearsal += ["--plan.expert-load", "1"]
    on_gpu(train, [*flags, *rehearsal], alone=True)
    report = json.loads((tmp_path / "run" / "rehearsal.json").read_text())
    played = report["measured"]["peak_bytes"] / GIB
    communicators = report["assumed"]["communicator_bytes"] / GIB
    print(f"{split}: real {real:.1f} GiB, rehearsed {played:.1f}, of which {communicators:.1f} for communicators")
    assert played == pytest.approx(real, rel=0.1)
