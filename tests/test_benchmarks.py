"""The scripts in benchmarks/, at a tiny size."""

import importlib
import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from spmd_rl import GRPO

from support import ROOT, tiny


def test_workload_r_prints_its_figures_and_fails_for_a_model_that_does_not_learn(checkpoint, tmp_path):
    for split in ("train", "test"):
        tiny.write_rows(tmp_path / f"{split}.jsonl", [{"question": "a lot?", "answer": "so\n#### 123456789"}] * 2)
    smaller = ["--steps", "2", "--rollout.prompts-per-step", "2", "--rollout.max-new-tokens", "4"]
    command = [sys.executable, ROOT / "benchmarks" / "gsm8k.py", "--data", tmp_path, "--", *smaller]
    result = subprocess.run([*command, "--model.name", checkpoint("llama")], capture_output=True, text=True)
    figures = {line[:22].strip(): line[22:].strip() for line in result.stdout.split("\n\n")[-1].splitlines()}
    assert (figures["accuracy before"], figures["accuracy after"]) == ("0.000", "0.000")
    assert float(figures["worst mismatch"]) < 1.001
    assert result.returncode == 1
    assert "the held-out accuracy ends below 0.47" in result.stderr


@pytest.mark.slow
def test_pass_at_k_evaluates_the_first_rows_before_and_after_the_chosen_objective(checkpoint, tmp_path):
    for split in ("train", "test"):
        tiny.write_rows(tmp_path / f"{split}.jsonl", [{"question": "a lot?", "answer": "so\n#### 123456789"}] * 3)
    script = [sys.executable, ROOT / "benchmarks" / "pass_at_k.py", "maxrl", "--steps", "1", "--rows", "2"]
    smaller = ["--rollout.prompts-per-step", "2", "--rollout.max-new-tokens", "4", "--model.name", checkpoint("llama")]
    command = [*script, "--data", tmp_path, "--keep", tmp_path, "--", *smaller]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    figures = {line[:22].strip(): line[22:].split()[0] for line in result.stdout.split("\n\n")[-1].splitlines()}
    assert figures["test rows"] == "2"
    assert [figures[f"pass@{k} {when}"] for k in (1, 32) for when in ("before", "after")] == ["0.000"] * 4
    (training,) = tmp_path.glob("*/maxrl-1")
    assert "scale: mean" in (training / "config.yaml").read_text()
    for name, model in {"before": checkpoint("llama"), "maxrl-1": training / "hf"}.items():
        options = json.loads((training.parent / f"{name}-on-2" / "eval.json").read_text())["options"]
        assert options["model"]["name"] == str(model)


def printed_figures(script, *words):
    result = subprocess.run([sys.executable, ROOT / "benchmarks" / script, *words], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return {line[:22].strip(): line[22:].strip() for line in result.stdout.split("\n\n")[-1].splitlines()}


@pytest.mark.slow
def test_a_workload_has_the_dry_runs_estimate_beside_its_step():
    figures = printed_figures("run.py", "smoke", "--shape", "tiny", "--steps", "2")
    assert 0 < float(figures["estimated step, s"]) < float(figures["step, s"])  # an H100's, against a CPU's


@pytest.mark.slow
def test_a_recipe_is_rehearsed_offline(checkpoint, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a lot?"}] * 16)
    folder = checkpoint("gpt-oss")
    smaller = ["--model.name", folder, "--model.tokenizer", folder, "--data.train", rows, "--plan.lengths", "4"]
    smaller += ["--rollout.prompts-per-step", "8", "--rollout.max-new-tokens", "64"]
    figures = printed_figures("rehearse.py", "gpt-oss-20b", "--", *smaller)
    assert figures["layout"] == "DP 8 with EP 8"
    assert float(figures["estimated step, s"]) >= float(figures["rehearsed step, s"]) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "billions"),
    {
        "llama-3.1-8b": 8.03,
        "verl-qwen3-8b": 8.19,
        "qwen3-30b-a3b": 30.5,
        "nano-w4a16": 31.6,
        "gpt-oss-20b": 20.9,
        "glm-4.7-flash": 29.9,
    }.items(),
)
def test_a_rehearsed_recipe_has_the_published_size_and_a_plan(tmp_path, monkeypatch, capsys, recipe, billions):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    rehearse = importlib.import_module("rehearse")
    rehearse.write_inputs(rehearse.JOBS[recipe], tmp_path)
    GRPO.train(GRPO.options([*rehearse.flags_for(recipe, tmp_path), "--dry-run", "--plan.gpu-gib", "78.5"]))
    print(said := capsys.readouterr().out)
    assert "verdict   fits" in said
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    assert model.num_parameters() / 1e9 == pytest.approx(billions, rel=2e-3)


@pytest.mark.slow
def test_a_workload_with_pictures_has_prompts_of_its_stated_length(tmp_path):
    command = [sys.executable, ROOT / "benchmarks" / "run.py", "smoke-pictures", "--shape", "qwen3.5-tiny"]
    result = subprocess.run([*command, "--steps", "2", "--keep", tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "up to 24 tokens" in result.stdout
    assert "4 pictures in 4 of them, with 64 picture tokens" in result.stdout
    figures = {line[:22].strip(): line[22:].strip() for line in result.stdout.split("\n\n")[-1].splitlines()}
    assert float(figures["worst mismatch"]) < 1.001
