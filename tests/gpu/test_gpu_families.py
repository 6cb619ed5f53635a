"""Windows, sinks, delta nets and router replay on a GPU, in bf16."""

import importlib.util

import numpy as np
import pytest

from spmd_rl.system.distributed import join

from support import oracle, runs, tiny
from support.delta_net import rule_errors
from support.ranks import on_gpu
from support.training import actual, expected, mixed_batch, new_trainer

pytestmark = pytest.mark.gpu
WITH_FLA = pytest.mark.skipif(importlib.util.find_spec("fla") is None, reason="needs fla-core")
NAMES = ["gemma3", "glm", "gpt-oss", pytest.param("qwen3.5", marks=WITH_FLA)]


@WITH_FLA
def test_the_triton_delta_rule_is_the_recurrence():
    assert max(on_gpu(rule_errors, "cuda", "rule_on_gpu")) < 5e-3  # its products are TF32


def train(folder, batch):
    with join() as mesh:
        return actual(new_trainer(folder, mesh, dtype="bf16", micro_batch_tokens=2000), batch, mesh.device)[2]


@pytest.mark.parametrize("name", NAMES)
def test_gradients_are_about_as_near_to_hugging_faces_as_qwen3s(checkpoint, name):
    """By the median tensor, since a rounding error may send a token to another expert."""
    batch, folders = mixed_batch(stretch=9), map(checkpoint, (name, "qwen3"))
    found, usual = (oracle.relative_errors(on_gpu(train, x, batch), expected(x, batch)[2]) for x in folders)
    print(found, usual)
    assert np.median(list(found.values())) < 3 * np.median(list(usual.values()))


@pytest.mark.parametrize("name", NAMES)
def test_grpo_keeps_the_two_sides_together_within_graphs(checkpoint, tmp_path, name):
    more = "--optim.lr", 1e-3, "--rollout.prompts-per-step", 16, "--rollout.max-new-tokens", 40, "--memory.sleep", True
    replay = ["--model.router-replay"] * (name in ("glm", "gpt-oss"))
    on_gpu(runs.train, runs.flags(checkpoint(name), tmp_path, *more, *replay))
    lines = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert max(line["mismatch/mult_prob_error"] for line in lines) < 1.05
    assert max(line.get("mismatch/routing", 0) for line in lines) < 0.05
    assert min(line["weights/shared_fraction"] for line in lines) > 0.98
