"""What large models need of a GPU: adapters in its kernels and graphs, the host's optimizer, and running out."""

import pytest
import torch

from spmd_rl.config import OptimConfig, ParallelConfig

from support import adapters, oracle, runs, tiny
from support.ranks import on_gpu, on_gpus, printed
from support.training import ADAM, assert_matches_oracle, expected, mixed_batch, stored, update_and_save

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("name", "ranks", "layout"), [("qwen2", 1, {}), ("moe", 2, {"tp": 2})])
def test_an_adapters_logprobs_and_gradients_in_fp32_are_pefts(checkpoint, tmp_path, name, ranks, layout):
    adapter, batches = adapters.write_adapter(checkpoint(name), tmp_path / "adapter"), [mixed_batch()]
    wanted = [expected(adapters.with_peft(checkpoint(name), adapter), batches[0], adapters.peft_gradients)]
    assert_matches_oracle(adapter, ranks, ParallelConfig(**layout), batches, [{"dtype": "fp32"}], on_gpus, wanted)


@pytest.mark.parametrize(("name", "ranks", "layout"), [("qwen3", 1, {}), ("moe", 1, {}), ("moe", 2, {"ep": 2})])
def test_grpo_with_an_adapter_keeps_the_two_sides_together_through_graphs_and_sleep(
    checkpoint, tmp_path, name, ranks, layout
):
    more = "--lora.rank", 4, "--loss.kl-coef", 1e-3, "--rollout.prompts-per-step", 8, "--memory.sleep", True
    on_gpus(ranks, runs.train, runs.flags(checkpoint(name), tmp_path, *more, *runs.layout_flags(layout)))
    lines = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert [line["weights/shared_fraction"] for line in lines] == [1.0] * 3
    assert max(line["mismatch/mult_prob_error"] for line in lines) < 1.05
    assert lines[-1]["kl"] > 0.1  # the updates were large


def test_a_product_in_bf16_keeps_a_change_that_is_far_below_its_rounding():
    assert on_gpu(adapters.kept_share, "cuda") == pytest.approx(1, abs=0.1)


def update_in_small_windows(folder, saves, offload):
    from spmd_rl.plan import footprint

    footprint.WINDOW_VALUES["cuda"] = 2**13  # so that each room is used many times
    update_and_save(folder, {}, None, saves, OptimConfig(**ADAM, weight_decay=0.1), dtype="fp32", offload=offload)


def test_the_hosts_optimizer_makes_the_ordinary_ones_updates(checkpoint, tmp_path):
    for offload in (False, True):
        saves = {tmp_path / f"start-{offload}": 0, tmp_path / f"end-{offload}": 3}
        on_gpu(update_in_small_windows, checkpoint("qwen3"), saves, offload)
    ends = stored(tmp_path / "end-True"), stored(tmp_path / "end-False")
    for kind, start in stored(tmp_path / "start-False").items():
        oracle.assert_same_gradients(*({name: x[kind][name] - start[name] for name in start} for x in ends))


def train_within(flags, size):
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
    runs.train(flags, "sft")


def test_a_run_that_really_runs_out_goes_on_with_smaller_micro_batches(checkpoint, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": f"{i} and so on " * 40} for i in range(64)])
    given = {"model.name": checkpoint("qwen3-wide-heads"), "data.train": rows, "train.batch-size": 64, "steps": 2}
    on_gpu(train_within, runs.spelled(given | {"output-dir": tmp_path / "run"}), 2**29)
    assert "out of memory while training; repeating that with micro-batches of 8192 tokens" in printed()
    assert len(tiny.read_lines(tmp_path / "run" / "metrics.jsonl")) == 2


@pytest.mark.slow
def test_the_quick_start_learns_with_an_adapter_in_bf16_within_twenty_steps(tmp_path):
    on_gpu(runs.train, ["--recipe", "quickstart-lora", "--output-dir", tmp_path])
    _, *lines = tiny.read_lines(tmp_path / "metrics.jsonl")
    print([(line["mismatch/mult_prob_error"], line.get("val/reward")) for line in lines])
    assert lines[-1]["step"] == 20
    assert lines[-1]["val/reward"] >= 0.8
    assert max(line["mismatch/mult_prob_error"] for line in lines) < 1.05
