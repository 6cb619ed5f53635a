"""What a run is planned for."""

import json
import shutil

import pynvml
import pytest
import torch

from spmd_rl.errors import UsageError
from spmd_rl.plan.hardware import host_bytes

from support import runs
from support.ranks import on_ranks, printed

QWEN3_8B = {
    **{"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288},
    **{"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
}


@pytest.fixture
def dry_run(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(QWEN3_8B))

    def run(*more, program="grpo"):
        flags = runs.flags(folder, tmp_path)[:8]
        on_ranks(1, runs.train, [*flags, "--dry-run", *more], program)
        return printed()

    return run


def test_a_dry_run_plans_for_the_gpus_that_it_is_told_of(dry_run):
    """8.19 billion parameters at 2, 4 and 12 bytes, of which the last are shared out."""
    said = dry_run("--plan.gpus", 8, "--plan.gpu-gib", 140)
    assert "bfloat16 weights, on GPU ranks as DP 8" in said
    assert "weights 15.3 GiB, gradients 30.5 GiB, optimizer 11.4 GiB" in said
    assert "memory    with 140.0 GiB: KV cache" in said
    with pytest.raises(UsageError, match=r"on each rank \(weights 15\.3, gradients 30\.5, offloaded optimizer 0\.6"):
        dry_run("--plan.gpu-gib", 24)
    said = dry_run("--plan.gpus", 4, "--plan.gpu-gib", 24, "--parallel.tp", 2, program="eval")
    assert "as DP 2 x TP 2" in said
    assert "weights 7.63 GiB" in said


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--dry-run", "--plan.gpus", 3, "--parallel.tp", 2], "does not divide the number of ranks, 3"),
        (["--plan.gpus", 8], "need --dry-run"),
    ],
)
def test_gpus_that_the_run_cannot_have_are_refused(checkpoint, tmp_path, more, message):
    with pytest.raises(UsageError, match=message):
        runs.train(runs.flags(checkpoint("llama"), tmp_path, *more))


def test_a_node_whose_gpus_torch_cannot_use_does_not_train_on_its_cpu(checkpoint, tmp_path, monkeypatch):
    """No such driver is at hand, so its answers are stood in for."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "535.104.05")
    with pytest.raises(UsageError, match=r"8 GPU.* driver 535\.104\.05.*580 or later"):
        runs.train(runs.flags(checkpoint("llama"), tmp_path))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("line", "root", "limit", "counts", "no_limit"),
    [
        ("0::/job/step", "", "memory.max", "anon 300\nfile 600\nshmem 100\n", "max"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "total_rss 300\ntotal_shmem 100\n", 2**63 - 4096),
    ],
)
def test_a_jobs_limit_counts_for_the_hosts_memory(tmp_path, monkeypatch, line, root, limit, counts, no_limit):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    own = tmp_path / "cgroup"
    own.write_text(f"3:cpu,cpuacct:/job\n{line}\n")
    for name, size in {"job": 1000, "job/step": no_limit}.items():
        folder = tmp_path / root / name
        folder.mkdir(parents=True)
        (folder / limit).write_text(f"{size}\n")
        (folder / "memory.stat").write_text(counts)
    assert host_bytes(tmp_path, own) == (1000 - 400) / 2
