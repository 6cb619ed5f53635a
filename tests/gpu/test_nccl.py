"""The layouts over NCCL: on a GPU for each rank if there are enough, and else as ranks that share one."""

import json
import signal

import numpy as np
import pytest
import torch

from spmd_rl.batch import Batch, Sequence
from spmd_rl.config import ParallelConfig

from support import runs, tiny
from support.ranks import on_gpus, on_ranks
from support.training import assert_matches_oracle, mixed_batch, stored, update_and_save

pytestmark = pytest.mark.gpu
LAYOUTS = {  # of two ranks
    "dp": ("llama", {}),
    "tp-sp": ("qwen3", {"tp": 2, "sp": True}),
    "pp": ("deep", {"pp": 2, "stage_layers": (1, 4)}),
    "vpp": ("deep", {"pp": 2, "vpp": 2}),
    "cp": ("qwen2", {"cp": 2}),
    "ep": ("moe", {"ep": 2}),
    "mamba-tp": ("hybrid-dense", {"tp": 2}),
}


@pytest.mark.usefixtures("untuned_mamba")
@pytest.mark.parametrize("case", LAYOUTS)
def test_grpo_in_bf16_keeps_shared_and_streamed_weights_together_after_large_updates(checkpoint, tmp_path, case):
    name, layout = LAYOUTS[case]
    val = tiny.write_rows(tmp_path / "val.jsonl", [{"prompt": "one"}])  # one engine has nothing to do
    more = "--optim.lr", 4e-3, "--loss.kl-coef", 1e-3, "--rollout.prompts-per-step", 8, "--data.val", val
    more += "--model.dtype", "bf16", *runs.layout_flags(layout)
    on_gpus(2, runs.train, runs.flags(checkpoint(name), tmp_path, *more))
    _, *lines = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    print([(line["mismatch/mult_prob_error"], line["mismatch/kl"], line["kl"]) for line in lines])
    assert [line["weights/shared_fraction"] for line in lines] == [0.0 if "pp" in layout else 1.0] * 3
    assert max(line["mismatch/mult_prob_error"] for line in lines) < 1.05
    assert np.mean([line["mismatch/kl"] for line in lines]) < 0.005
    assert lines[-1]["kl"] > 0.1  # the updates were large


@pytest.mark.usefixtures("exact_triton")
@pytest.mark.parametrize("case", LAYOUTS)
def test_logprobs_and_gradients_in_fp32_are_hugging_faces(checkpoint, case):
    name, layout = LAYOUTS[case]
    batches = [mixed_batch(), Batch((Sequence.of(range(5, 12), [20]),))]  # the second leaves a rank with nothing
    assert_matches_oracle(checkpoint(name), 2, ParallelConfig(**layout), batches, [{"dtype": "fp32"}], on_gpus)


def test_a_run_with_a_rank_killed_within_a_save_resumes_in_another_layout(checkpoint, tmp_path):
    more = "--steps", 4, "--checkpoint.every", 2, "--optim.lr", 3e-3, "--rollout.no-cuda-graphs"
    flags, folder = runs.flags(checkpoint("qwen3-bf16"), tmp_path, *more, "--model.dtype", "bf16"), tmp_path / "run"
    with pytest.raises(AssertionError, match="rank 1 died with status -9"):
        on_gpus(2, runs.train_until, flags, "open */step-000004.partial/state/*.distcp w", signal.SIGKILL, rank=1)
    lost = tiny.read_lines(folder / "metrics.jsonl")

    on_gpus(2, runs.train, [*flags, "--parallel.tp", 2])
    lines = tiny.read_lines(folder / "metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert lines[:2] == lost[:2]
    assert max(line["mismatch/mult_prob_error"] for line in lines) < 1.05
    assert json.loads((folder / "checkpoints/step-000004/state/counts.json").read_text())["adam_steps"] == 4


def test_the_masters_start_as_on_a_cpu_and_another_layout_reads_all_state_bit_for_bit(checkpoint, tmp_path):
    folder, (cpu, start, saved, read) = checkpoint("moe-bf16"), (tmp_path / str(number) for number in range(4))
    on_ranks(1, update_and_save, folder, {}, None, {cpu: 0}, dtype="bf16")
    on_gpus(2, update_and_save, folder, {"ep": 2}, None, {start: 0, saved: 2}, dtype="bf16")
    on_gpus(2, update_and_save, folder, {"pp": 2}, saved, {read: 0}, dtype="bf16")
    torch.testing.assert_close((stored(start), stored(read)), (stored(cpu), stored(saved)), atol=0, rtol=0)
    assert all(moment.any() for key, moment in stored(read)["exp_avg"].items() if ".experts." not in key)
