"""A dry run's table, its time against steps that were measured on a GPU, and the layout that it names."""

import json
import math
import random
import re

import pytest

from spmd_rl.config import PlanConfig
from spmd_rl.errors import UsageError
from spmd_rl.plan.links import exchange_seconds

from support import runs, tiny
from support.benchmark import benchmark

SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
MOE = {"model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "num_key_value_heads": 4}
MOE |= {"num_attention_heads": 32, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
BOTH_OPTIONS = {"rollout.weight-dtype": "int8", "train.products": "fp8"}


@pytest.fixture
def dry_run(tmp_path, capsys):
    tiny.write_tokenizer(tmp_path)

    def run(shape, *flags, program="grpo", row_tokens=256):
        config = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960}
        if shape == "moe":
            config |= MOE
        else:
            config |= dict(zip(SIZES, benchmark.SHAPES[shape], strict=False))
            config["tie_word_embeddings"] = shape not in benchmark.UNTIED
        (tmp_path / "config.json").write_text(json.dumps(config))
        row = {"prompt": "c" * (row_tokens - 1), "answer": 2}
        if program == "sft":
            row = {"text": "c" * (row_tokens - 2)}
        rows = tiny.write_rows(tmp_path / "rows.jsonl", [row])
        quick_reward = [] if program == "sft" else ["--reward.fn", "last_number"]
        capsys.readouterr()
        runs.train(["--model.name", tmp_path, "--data.train", rows, "--dry-run", *quick_reward, *flags], program)
        return capsys.readouterr().out

    return run


def step_seconds(said):
    return float(re.search(r"time +on .*: about ([\d.e+]+) s a step", said)[1])


def long_tail():
    """The lengths in the second step of workload C, as benchmarks/steps.py draws them."""
    rng = random.Random(2)
    difficulties = [rng.gauss(0, 0.7) for _ in range(32)]
    lengths = [round(700 * math.exp(difficulty + rng.gauss(0, 0.5))) for difficulty in difficulties for _ in range(8)]
    return [min(max(length, 16), 8192) for length in lengths]


@pytest.mark.parametrize(
    ("name", "shape", "settings", "measured"),
    [
        ("A", "qwen3-1.7b", {}, 5.15),
        ("B", "qwen3-1.7b", {}, 3.33),
        ("C", "qwen3-1.7b", {}, 21.0),
        ("A", "qwen3-4b", {}, 11.7),
        ("A", "qwen3-4b", {"plan.card": "h200"}, 10.4),
        ("A", "qwen3-8b", {}, 19.6),
        ("A", "qwen3-1.7b", BOTH_OPTIONS, 4.58),
        ("C", "qwen3-1.7b", BOTH_OPTIONS, 17.6),
        ("A", "qwen3-8b", BOTH_OPTIONS, 16.4),
    ],
)
def test_the_estimate_is_within_30_percent_of_a_measured_step(dry_run, name, shape, settings, measured):
    work = benchmark.WORKLOADS[name]
    options = {"rollout.prompts-per-step": work.prompts, "rollout.samples-per-prompt": work.samples}
    options |= {"rollout.max-new-tokens": work.new_tokens, "plan.card": "h100"} | settings
    if work.long_tail:
        options["plan.lengths"] = long_tail()
        assert sum(long_tail()) == 203_037  # as the measured step had
    said = dry_run(shape, *runs.spelled(options), "--rollout.ignore-eos", row_tokens=work.prompt_tokens)
    print(said.partition("--- row")[0])
    assert step_seconds(said) == pytest.approx(measured, rel=0.3)


@pytest.mark.parametrize(
    ("shape", "options", "row_tokens", "planned"),
    [
        (
            "qwen3-1.7b",
            {"plan.gpus": 1, "rollout.prompts-per-step": 32, "rollout.max-new-tokens": 512, "rollout.ignore-eos": []},
            256,
            "KV cache 15.8 GiB, micro-batch 10752 tokens",
        ),
        (
            "moe",
            {"plan.gpus": 32, "parallel.ep": 8, "rollout.prompts-per-step": 256, "rollout.max-new-tokens": 1024},
            100,
            "KV cache 6.26 GiB, micro-batch 2816 tokens",
        ),
    ],
)
def test_the_plan_is_the_one_that_a_rank_makes_on_an_h100(dry_run, shape, options, row_tokens, planned):
    """Workload A's run and the rehearsal of `qwen3-30b-a3b` made these, with the memory that they found free."""
    said = dry_run(shape, *runs.spelled(options), "--rollout.samples-per-prompt", 8, row_tokens=row_tokens)
    assert planned in said


def test_the_table_adds_up_to_the_verdict_and_the_time(dry_run):
    said = dry_run("qwen3-1.7b", "--plan.gpus", 2, "--loss.kl-coef", 0.1, "--steps", 2000)
    rows = re.findall(r"^ {10}([a-z ]+?) +([\d.]+) +([\d.]+) +([\d.]+) +([\d.]+) +([\d.]+)$", said, re.M)
    table = {name: [float(cell) for cell in cells] for name, *cells in rows}
    assert list(table) == ["generate", "run a frozen model", "train", "update"]
    for *parts, total, seconds in table.values():
        assert sum(parts) == pytest.approx(total, abs=0.2)
        assert seconds > 0
    peak = float(re.search(r"verdict +fits; estimated peak ([\d.]+) GiB", said)[1])
    assert peak == max(row[3] for row in table.values())
    assert step_seconds(said) == pytest.approx(sum(row[4] for row in table.values()), rel=0.02)
    hours, minutes, seconds = map(int, re.search(r"and (\d+):(\d+):(\d+) for 2000 steps", said).groups())
    assert 3600 * hours + 60 * minutes + seconds == pytest.approx(2000 * step_seconds(said), rel=0.01)
    assert "layout" not in said.partition("--- row")[0]


def test_text_takes_six_operations_for_each_parameter_and_token_on_the_card_that_is_named(dry_run):
    """1.72 billion parameters and 65,536 tokens. No card exceeds its peak, and a good trainer reaches a third of it."""
    for card, peak in {"a100": 312e12, "h100": 989e12}.items():
        said = dry_run("qwen3-1.7b", "--plan.card", card, "--train.batch-size", 64, program="sft", row_tokens=1024)
        assert 1 < step_seconds(said) / (6 * 1.72e9 * 65536 / peak) < 3
    assert "with 140.0 GiB" in dry_run("qwen3-1.7b", "--plan.card", "h200", program="sft")


def test_a_default_layout_that_does_not_fit_is_told_the_fastest_that_does(dry_run, capsys):
    with pytest.raises(UsageError, match="GiB are free") as refusal:
        dry_run("moe", "--plan.gpus", 16)
    said = capsys.readouterr().out
    assert "verdict   does not fit into 79.2 GiB" in said
    flags, seconds = re.search(
        r"layout +use (.*), which fits and is among the fastest: about ([\d.]+) s", said
    ).groups()
    assert f"It fits with {flags};" in str(refusal.value)
    assert step_seconds(dry_run("moe", "--plan.gpus", 16, *flags.split())) == float(seconds)
    for other in ("--parallel.ep 8", "--parallel.ep 16", "--parallel.tp 4"):
        assert step_seconds(dry_run("moe", "--plan.gpus", 16, *other.split())) >= float(seconds) / 1.1


def test_a_job_on_six_gpus_is_told_a_layout_with_three_stages(dry_run):
    with pytest.raises(UsageError, match=r"It fits with --parallel.tp 2 --parallel.pp 3;"):
        dry_run("qwen3-32b", "--plan.gpus", 6)


def test_a_default_layout_that_is_far_slower_is_told_so_but_a_chosen_one_is_left_alone(dry_run):
    """A few long completions wait for the weights to be read, and TP divides those."""
    flags = ["--plan.gpus", 8, "--rollout.prompts-per-step", 4, "--rollout.max-new-tokens", 4096]
    said = dry_run("qwen3-8b", *flags)
    advised = re.search(r"layout +use (--parallel.tp \d.*), which fits", said)[1]
    assert step_seconds(dry_run("qwen3-8b", *flags, *advised.split())) < step_seconds(said) / 1.3
    assert "the fastest" not in dry_run("qwen3-8b", *flags, "--parallel.pp", 2)


def test_the_two_ends_of_a_pipeline_add_up_a_tied_embeddings_gradient(dry_run):
    flags = ["--parallel.pp", 2, "--plan.gpus-per-node", 1, "--plan.network-speed", 0.01, "--train.batch-size", 1]
    said = dry_run("qwen3-1.7b", *flags, program="sft", row_tokens=16)
    assert step_seconds(said) == pytest.approx(151936 * 2048 * 4 / 1e7, rel=0.02)


def test_no_time_is_claimed_for_a_cpu_or_for_an_evaluation(dry_run):
    said = dry_run("tiny")
    assert "verdict   fits" in said
    assert "is estimated for GPUs only" in said
    with pytest.raises(UsageError, match=r"--plan\.link-speed is for the time of a training step"):
        dry_run("tiny", "--plan.link-speed", 100, program="eval")


def test_an_exchange_takes_the_time_of_its_slowest_link():
    plan = PlanConfig(link_speed=100, network_speed=10)
    assert exchange_seconds("all_reduce", range(4), 1e9, 0, plan) == pytest.approx(2 * 0.75 / 100)
    assert exchange_seconds("all_gather", [0, 8], 1e9, 0, plan) == pytest.approx(0.5 / 10)
    assert exchange_seconds("all_gather", range(16), 1e9, 0, plan) == pytest.approx(15 / 16 / 80)
    assert exchange_seconds("send", [0, 8], 1e9, 0, plan) == pytest.approx(1 / 10)
    assert exchange_seconds("all_reduce", [3], 1e9, 5, plan) == 0


@pytest.mark.parametrize(
    ("program", "name", "more"),
    [
        ("ppo", "hybrid", "--updates-per-step 2 --parallel.ep 4"),
        ("distill", "qwen3.5-moe", "--teacher.name MODEL --parallel.pp 2"),
        ("grpo", "gemma3", "--lora.rank 4 --loss.kl-coef 0.1 --parallel.cp 2"),
        ("dpo", "gpt-oss", ""),
        ("reward_model", "llama", ""),
    ],
)
def test_every_program_and_kind_of_layer_has_a_time(checkpoint, tmp_path, capsys, program, name, more):
    flags = runs.flags(checkpoint(name), tmp_path)
    if program in ("dpo", "reward_model"):
        pairs = tiny.write_rows(tmp_path / "pairs.jsonl", [{"prompt": "say", "chosen": " yes", "rejected": " no"}])
        flags = ["--model.name", checkpoint(name), "--data.train", pairs]
    more = more.replace("MODEL", str(checkpoint(name))).split()
    runs.train([*flags, *more, "--dry-run", "--plan.gpus", 16], program)
    said = capsys.readouterr().out
    assert 0 < step_seconds(said) < 1
    assert ("run a frozen model" in said) == (program in ("distill", "grpo", "dpo"))
