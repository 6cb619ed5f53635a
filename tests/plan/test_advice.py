"""A job that does not fit is refused, and the refusal's advice works."""

import json
import re
import shlex

import pytest

from spmd_rl.errors import UsageError

from support import mostly_slow, runs, tiny

QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
QWEN3 |= {"num_attention_heads": 32, "max_position_embeddings": 40960}
SHAPES = {
    "4b": {"num_hidden_layers": 36, "hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True},
    "8b": {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288},
    "30b-a3b": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
LONG = "--lora.rank 32 --rollout.max-new-tokens 32768"


@pytest.fixture
def dry_run(tmp_path):
    tiny.write_tokenizer(tmp_path)

    def run(program, shape, flags, shortest=10):
        (tmp_path / "config.json").write_text(json.dumps(QWEN3 | SHAPES[shape]))
        content = [{"question": "1+1?", "answer": 2}]
        if program == "sft":
            content = [{"text": "a " * 15000}, {"text": "a " * shortest}]
        rows = tiny.write_rows(tmp_path / "rows.jsonl", content)
        data = "--data.val" if program == "eval" else "--data.train"
        runs.train(["--model.name", tmp_path, data, rows, "--dry-run", *shlex.split(flags)], program)

    return run


@pytest.mark.parametrize(
    ("program", "shape", "gib", "flags", "advice"),
    mostly_slow(
        [
            ("grpo", "4b", 24, LONG, "--rollout.max-new-tokens"),
            ("ppo", "8b", 80, LONG, "2 GPUs and --parallel.tp 2"),
            ("grpo", "8b", 40, "--plan.gpus 8", "It fits with --parallel.tp"),
            ("grpo", "8b", 40, "--plan.gpus 256", "It fits with --parallel.tp"),
            ("grpo", "30b-a3b", 80, "--plan.gpus 8", "It fits with --parallel.tp 2 --parallel.ep 8"),
            ("grpo", "4b", 80, "--rollout.max-new-tokens 32768 --train.recompute False", "--train.recompute None"),
            ("grpo", "8b", 18, "--plan.gpus 8 --parallel.tp 8 --rollout.tp 1", "--rollout.tp None"),
            ("sft", "4b", 24, "--lora.rank 8 --train.logprob-chunk-tokens 100000", "--train.logprob-chunk-tokens"),
            ("grpo", "4b", 24, f"{LONG} --overlong.buffer 16384", "2 GPUs"),
            ("sft", "4b", 16, "--lora.rank 8", "--data.max-tokens"),
            ("eval", "8b", 16, "", "2 GPUs and --parallel.tp 2"),
        ]
    ),
)
def test_each_cure_in_a_refusal_gives_a_plan_that_fits(dry_run, capsys, program, shape, gib, flags, advice):
    flags += f" --plan.gpu-gib {gib}"
    with pytest.raises(UsageError, match=f"{gib}.0 GiB are free. It fits with") as refusal:
        dry_run(program, shape, flags)
    assert advice in str(refusal.value)
    for cure in str(refusal.value).split("It fits with ")[1].split("; or with "):
        more = re.sub(r"(\d+) GPUs( and)?", r"--plan.gpus \1", cure.removesuffix(", which drops longer rows"))
        dry_run(program, shape, f"{flags} {more}")
        said = capsys.readouterr().out
        assert len(re.findall(rf"memory +with {gib}\.0 GiB: .*", said)) == 1
        (line,) = re.findall("verdict +fits.*", said)
        if program != "eval":
            assert float(re.search(r"estimated peak ([\d.]+)", line)[1]) <= gib


def test_a_limit_that_would_leave_no_row_is_not_advised(dry_run):
    with pytest.raises(UsageError, match="GiB are free") as refusal:
        dry_run("sft", "4b", "--lora.rank 8 --plan.gpu-gib 16", shortest=15000)
    assert "--data.max-tokens" not in str(refusal.value)


def test_a_job_that_no_layout_helps_is_told_so(dry_run):
    with pytest.raises(UsageError, match="No other layout fits either"):
        dry_run("grpo", "8b", "--plan.gpu-gib 2")
