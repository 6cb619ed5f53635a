"""A rehearsal against the real ranks that it stands for, and with every program."""

import ctypes
import json
import re
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import patch

import pytest
from transformers import AutoModelForSequenceClassification

import spmd_rl
from spmd_rl.errors import UsageError

from support import runs, tiny
from support.ranks import on_ranks, printed

M_MMAP_THRESHOLD = -3
WIDE = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": 4096}


def read_report(scratch):
    return json.loads((scratch / "run" / "rehearsal.json").read_text())


def rehearse(flags, gpus, program="grpo"):
    on_ranks(1, runs.train, [*flags, "--rehearse", "--plan.gpus", gpus], program)


def exchanged(report, phase, kind, ranks):
    exchanges = report["measured"]["exchanges"]
    return sum(x["bytes"] for x in exchanges if (x["phase"], x["kind"], x["ranks"]) == (phase, kind, ranks))


def text_flags(folder, scratch, *more, pairs=False):
    rows = [{"text": f"{i} " + "say more words " * 4} for i in range(8)]
    if pairs:
        rows = [{"prompt": f"say {i}", "chosen": " yes yes", "rejected": " no no"} for i in range(8)]
    given = {"model.name": folder, "data.train": tiny.write_rows(scratch / "rows.jsonl", rows)}
    return [*runs.spelled(given | {"output-dir": scratch / "run", "train.batch-size": 4, "steps": 50}), *more]


def process_bytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def train_and_observe(flags):
    """On a rank, real or rehearsed: its parameters, and its memory before the models load and at its highest."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)  # so that a tensor's memory goes back when it is freed
    seen = {"expert rows": 0}

    class Observed(spmd_rl.GRPO):
        def before_loading(self):
            for thread in threading.enumerate():
                if thread.name == "read-ahead":  # whose buffer of 64 MiB would count as the libraries'
                    thread.join()
            seen["before"] = process_bytes("VmRSS")

        def step(self, number):
            from spmd_rl.trainer.megatron.experts import GroupedExperts

            def count_rows(experts, rows, *more):
                seen["expert rows"] += len(rows)
                return forward(experts, rows, *more)

            forward = GroupedExperts.forward
            with patch.object(GroupedExperts, "forward", count_rows):
                metrics = super().step(number)
            seen["parameters"] = sum(weight.nbytes for weight in self.trainer.weights().values())
            seen["peak"] = process_bytes("VmHWM")
            return metrics

    Observed.train(Observed.options([str(flag) for flag in flags]))
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [("llama", {}), ("llama", {"tp": 2}), ("moe", {"ep": 2}), ("llama", {"pp": 2})],
    ids=["dp", "tp", "ep", "pp"],
)
def test_a_rehearsal_has_the_parameters_and_the_peak_of_the_fullest_real_rank(tmp_path, name, layout):
    """The peaks are also compared without the libraries' memory, which would hide most of a difference."""
    folder = tiny.write_model(name, tmp_path / "model", **WIDE, moe_intermediate_size=128)
    more = {"steps": 2, "checkpoint.keep": 0, "optim.lr": 1e-6, "rollout.max-new-tokens": 64}
    more |= {"rollout.prompts-per-step": 8, "rollout.samples-per-prompt": 8}
    flags = runs.flags(folder, tmp_path, *runs.spelled(more), "--rollout.ignore-eos", *runs.layout_flags(layout))
    with (tmp_path / "reward.py").open("a") as file:
        file.write("def vowels(completion_ids, **_):\n    return [sum(ids) for ids in completion_ids]\n")
    real = on_ranks(2, train_and_observe, flags)
    fullest = max(real, key=lambda rank: rank["peak"] - rank["before"])
    flags += ["--rehearse", "--plan.gpus", 2]
    if "ep" in layout:  # the default load errs on the safe side, and the closer comparison is at the real one
        on_ranks(1, train_and_observe, flags)
        assert 1 <= read_report(tmp_path)["measured"]["peak_bytes"] / fullest["peak"] <= 1.1
        rows = [rank["expert rows"] for rank in real]
        flags += ["--plan.expert-load", 2 * max(rows) / sum(rows)]
    (played,) = on_ranks(1, train_and_observe, flags)
    report = read_report(tmp_path)

    peak = report["measured"]["peak_bytes"]
    growth = (peak - played["before"]) / 2**20
    real_growth = [(rank["peak"] - rank["before"]) / 2**20 for rank in real]
    print(f"rank {report['played']['rank']}: {peak / fullest['peak']:.3f}; {growth:.0f} MiB against {real_growth}")
    assert report["measured"]["parameter_bytes"] == {"policy": real[report["played"]["rank"]]["parameters"]}
    assert report["measured"]["parameter_bytes"] == {"policy": fullest["parameters"]}
    assert peak == pytest.approx(fullest["peak"], rel=0.1)
    assert growth == pytest.approx(max(real_growth), rel=0.1)


def test_a_rehearsal_reports_one_rank_of_32_and_leaves_nothing_like_a_model(checkpoint, tmp_path):
    more = {"parallel.tp": 2, "rollout.prompts-per-step": 16, "plan.lengths": [3, 9], "steps": 100}
    more |= {"plan.link-speed": 0.001, "plan.network-speed": 0.0001}
    rehearse(runs.flags(checkpoint("llama"), tmp_path, *runs.spelled(more), "--overlong.filter", rows=16), 32)
    report = read_report(tmp_path)
    print(said := printed())
    files = {file.relative_to(tmp_path / "run").as_posix() for file in (tmp_path / "run").rglob("*") if file.is_file()}
    assert files == {"rehearsal.json", "logs/rehearsal.log"}
    assert report["format_version"] == 1
    assert report["job"]["layout"] == "DP 16 x TP 2"
    assert "warning" not in said
    assert all(f"assumed   {note}" in said for note in report["assumed"]["notes"])

    # Two layers of 128 x (384 + 3 x 160) and two tables of 64 x 128 are halved; five norms are not.
    parameters = 4 * ((2 * 128 * 864 + 2 * 64 * 128) // 2 + 5 * 128)
    measured = report["measured"]
    assert measured["parameter_bytes"] == {"policy": parameters}
    assert measured["trained_tokens"] == 64 * (3 + 9) / 2
    assert {"generate", "train", "load"} <= measured["peak_bytes_by_phase"].keys()
    gradients = exchanged(report, "train", "reduce_scatter", list(range(0, 32, 2)))
    assert gradients == pytest.approx(parameters, rel=0.02)  # with the buffer's padding
    assert exchanged(report, "generate", "all_reduce", [0, 1]) > 0

    # Four of the sixteen ranks are on each node, so the gradients leave it at 4 x 0.1 MB/s.
    estimated = report["estimated"]
    assert any(x == pytest.approx(gradients * 15 / 16 / 4e5, rel=0.01) for x in estimated["seconds_by_exchange"])
    assert estimated["step_seconds"] == pytest.approx(measured["step_seconds"] + sum(estimated["seconds_by_exchange"]))
    assert estimated["run_seconds"] > 99 * estimated["step_seconds"]


def test_a_rare_length_counts_as_rarely_as_it_is_given(checkpoint, tmp_path):
    more = {"rollout.prompts-per-step": 8, "plan.lengths": [2, 2, 2, 10]}
    rehearse(runs.flags(checkpoint("llama"), tmp_path, *runs.spelled(more), rows=8), 16)
    assert read_report(tmp_path)["measured"]["trained_tokens"] == 32 * 4


def rehearse_and_see_first_micro_batches(flags, program):
    seen = []

    class Observed(program):
        def on_step_finished(self):
            super().on_step_finished()
            seen.append([tokens for sizes in self.run.mesh.ledger.passes for tokens in sizes])

    Observed.train(Observed.options([*map(str, flags), "--rehearse", "--plan.gpus", "4"]))
    return seen[0]


@pytest.mark.parametrize("program", [spmd_rl.SFT, spmd_rl.GRPO])
def test_the_played_rank_trains_the_longest_row(checkpoint, tmp_path, program):
    texts = [f"say {i}" for i in range(63)] + ["a" * 100]
    flags = text_flags(checkpoint("llama"), tmp_path)
    column = "text"
    if program is spmd_rl.GRPO:
        flags = runs.flags(checkpoint("llama"), tmp_path, "--rollout.prompts-per-step", 4)
        column = "prompt"
    rows = tiny.write_rows(tmp_path / "skewed.jsonl", [{column: x} for x in texts])
    (sizes,) = on_ranks(1, rehearse_and_see_first_micro_batches, [*flags, "--data.train", rows], program)
    assert max(sizes) > 100


@pytest.mark.parametrize("option", ["--advantage.per-reward", "--overlong.filter"])
def test_samples_are_trained_although_all_are_cut_off_and_rewarded_alike(checkpoint, tmp_path, option):
    flags = runs.flags(checkpoint("llama"), tmp_path, "--plan.lengths", 4, option)
    (tmp_path / "reward.py").write_text("def vowels(completions, **_):\n    return [0.0] * len(completions)\n")
    rehearse(flags, 2)
    measured = read_report(tmp_path)["measured"]
    ((tokens,),) = measured["micro_batches"]  # an inert sample would have a pass of its own, and a filler the update's
    assert tokens > 4 * 4


@pytest.mark.parametrize("load", [1, 3])
def test_the_played_ranks_experts_get_the_stated_load(checkpoint, tmp_path, load):
    rehearse(text_flags(checkpoint("moe"), tmp_path, "--parallel.ep", 4, "--plan.expert-load", load), 4, "sft")
    report = read_report(tmp_path)
    ((tokens,),) = report["measured"]["micro_batches"]
    # In two layers, both ways, forward and backward: two copies of each token's 64 values. And their weights, one way.
    fair = 2 * 2 * tokens * 2 * (2 * 64 + 1) * 4
    assert exchanged(report, "train", "all_to_all", [0, 1, 2, 3]) == pytest.approx(load * fair, rel=0.03)


@pytest.mark.parametrize(("stage_layers", "stage"), [([3, 1, 1], 0), ([1, 3, 1], 1), ([1, 1, 3], 2)])
def test_a_pipelines_fullest_stage_is_played(checkpoint, tmp_path, stage_layers, stage):
    layout = runs.layout_flags({"pp": 3, "stage_layers": stage_layers})
    rehearse(text_flags(checkpoint("deep"), tmp_path, *layout, "--train.micro-batch-tokens", 64), 6, "sft")
    report = read_report(tmp_path)
    assert report["played"] == {"rank": 2 * stage, "stage": stage, "device": "CPU", "steps": 2}
    (sizes,) = report["measured"]["micro_batches"]
    neighbours = 2 if stage == 1 else 1
    sent = exchanged(report, "train", "send", [0, 2, 4])
    assert sent == pytest.approx(neighbours * sum(sizes) * 64 * 4, rel=0.01)
    training = report["measured"]["seconds_by_phase"]["train"]
    assert report["estimated"]["pipeline_idle_seconds"] == pytest.approx(training * 2 / len(sizes))


ENVIRONMENT = """
class Echo:
    def __init__(self, row):
        pass

    def start(self):
        return "go on"

    def step(self, message):
        return "again", 0.0, False
"""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("program", "name", "more", "phases"),
    [
        ("ppo", "llama", "--parallel.pp 2 --plan.stage 0 --critic.warmup-steps 2", "generate train"),
        ("dpo", "llama", "--parallel.tp 2 --parallel.sp --lora.rank 4", "train"),
        ("distill", "moe", "--parallel.ep 4 --parallel.tp 2 --teacher.name MODEL", "generate teacher train"),
        slow("distill", "llama", "--parallel.pp 2 --plan.stage 0 --teacher.name MODEL --loss.top-k 4", "teacher"),
        slow("dpo", "deep", "--parallel.pp 2 --parallel.vpp 2 --plan.stage 0", "train"),
        slow("grpo", "deep", "--parallel.pp 2 --parallel.vpp 2 --plan.stage 1 --train.recompute True", "train"),
        slow("grpo", "llama", "--loss.kl-coef 0.1 --updates-per-step 2 --memory.offload-optimizer True", "train"),
        slow("grpo", "llama", "--parallel.cp 2 --rollout.tp 2 --model.random-init --profile", "handover"),
        slow("grpo", "llama", "--parallel.pp 2 --parallel.tp 2 --lora.rank 4 --plan.stage 1", "train"),
        slow("grpo", "moe", "--parallel.ep 8 --model.router-replay --model.router-aux-coef 0.01", "train"),
        slow("grpo", "moe", "--parallel.ep 2 --rollout.weights streamed", "handover"),
        slow("grpo", "hybrid", "--parallel.ep 2 --parallel.pp 2", "train"),
        slow("grpo", "hybrid", "--parallel.ep 8 --quant.format nvfp4-w4a16", "train"),
        slow("distill", "moe", "--parallel.ep 4 --quant.format nvfp4-w4a4 --teacher.name MODEL", "train"),
        slow("grpo", "llama", "--parallel.pp 2 --quant.format nvfp4-w4a4", "train"),
        slow("reward_model", "llama", "--parallel.pp 2 --parallel.tp 2", "train"),
        slow("ppo", "llama", "--reward.model JUDGE", "reward"),
        slow("grpo", "gpt-oss", "--parallel.ep 8", "train"),
        slow("grpo", "llama", "--parallel.tp 2 --env.name ENVIRONMENT --env.max-turns 2", "generate train"),
    ],
)
def test_every_program_rehearses_with_the_other_features(checkpoint, tmp_path, program, name, more, phases):
    (tmp_path / "echo.py").write_text(ENVIRONMENT)
    if "JUDGE" in more:
        AutoModelForSequenceClassification.from_pretrained(checkpoint(name), num_labels=1).save_pretrained(tmp_path)
        tiny.write_tokenizer(tmp_path)
        more = more.replace("JUDGE", str(tmp_path))
    more = more.replace("MODEL", str(checkpoint(name))).replace("ENVIRONMENT", f"{tmp_path}/echo.py:Echo").split()
    if program in ("dpo", "reward_model"):
        flags = text_flags(checkpoint(name), tmp_path, *more, pairs=True)
    else:
        flags = runs.flags(checkpoint(name), tmp_path, "--rollout.prompts-per-step", 5, *more)
    rehearse(flags, 8, program)
    report = read_report(tmp_path)
    measured = report["measured"]
    assert report["job"]["algorithm"] == program
    assert all(measured["seconds_by_phase"][phase] > 0 for phase in phases.split())
    assert measured["trained_tokens"] > 0
    assert any(exchange["kind"] == "reduce_scatter" for exchange in measured["exchanges"])
    assert ("critic" in measured["parameter_bytes"]) == (program == "ppo")
    assert (tmp_path / "run" / "trace-rehearsal.json.gz").exists() == ("--profile" in more)
    assert not (tmp_path / "run" / "hf").exists()


def rehearse_train_and_rehearse(flags, folder):
    rehearsal = [*flags, "--rehearse", "--plan.gpus", 4, "--parallel.tp", 2]
    runs.train(rehearsal, "sft")
    runs.train(flags, "sft")
    before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    runs.train([*rehearsal, "--plan.gpus", 8], "sft")
    return {file.name for file in folder.rglob("*") if file.is_file() and before.get(file) != file.read_bytes()}


def test_dpos_estimate_has_the_references_pass_over_all_pairs(checkpoint, tmp_path):
    rehearse(text_flags(checkpoint("llama"), tmp_path, "--train.batch-size", 1, pairs=True), 1, "dpo")
    report = read_report(tmp_path)
    later_steps = report["estimated"]["run_seconds"] - report["measured"]["start_seconds"]
    assert later_steps / report["estimated"]["step_seconds"] == pytest.approx(49 + (8 - 2) / 3)


def test_a_script_can_rehearse_and_train_in_one_folder(checkpoint, tmp_path):
    flags = text_flags(checkpoint("llama"), tmp_path, "--steps", 2)
    (changed,) = on_ranks(1, rehearse_train_and_rehearse, flags, tmp_path / "run")
    assert changed == {"rehearsal.json", "rehearsal.log"}
    assert len(tiny.read_lines(tmp_path / "run" / "metrics.jsonl")) == 2


@pytest.mark.slow
def test_the_launcher_rehearses_once(checkpoint, tmp_path, leaves_no_process):
    flags = text_flags(checkpoint("llama"), tmp_path, "--parallel.pp", "2", "--plan.stage", "1", "--plan.gpus", "8")
    command = [sys.executable, "-m", "spmd_rl.launch", "sft", *flags, "--rehearse"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("estimated a step") == 1
    assert read_report(tmp_path)["played"]["rank"] == 4


def test_a_rehearsal_plans_for_the_memory_that_it_is_told_of(checkpoint, tmp_path):
    with pytest.raises(UsageError, match="GiB are free"):
        rehearse(text_flags(checkpoint("llama"), tmp_path, "--plan.gpu-gib", 0.001), 2, "sft")
    assert not (tmp_path / "run" / "rehearsal.json").exists()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--rehearse --dry-run", "--dry-run and --rehearse exclude each other"),
        ("--rehearse --rollout.max-lag 1", "--rehearse cannot go with --rollout.max-lag"),
        ("--rehearse --plan.lengths 5 11", "--plan.lengths has 11, which is above --rollout.max-new-tokens 10"),
        ("--rehearse --plan.stage 2 --parallel.pp 2", "--plan.stage 2 must be below --parallel.pp"),
        ("--rehearse --plan.card h200", "--plan.card needs --dry-run"),
        ("--rehearse --plan.gpus 3 --parallel.tp 2", "does not divide the number of ranks, 3"),
        ("--dry-run --plan.steps 3", "--plan.steps needs --rehearse"),
        ("--plan.lengths 5", r"\(--plan.lengths\) need --dry-run or --rehearse"),
    ],
)
def test_what_cannot_be_rehearsed_is_refused_by_name(checkpoint, tmp_path, more, message):
    with pytest.raises(UsageError, match=message):
        runs.train(runs.flags(checkpoint("llama"), tmp_path, *more.split()))
    assert not (tmp_path / "run").exists()
