"""The programs as a script or a notebook calls them."""

import gc
import os
import signal
import threading
import weakref

import datasets
import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

from spmd_rl import GRPO, SFT, Environment, EvalConfig, GRPOConfig, RunError, SFTConfig, UsageError, evaluate

from support import ROOT, oracle, runs, tiny
from support.ranks import on_ranks

ROWS = [{"question": f"{i} - {i}?", "answer": 0} for i in range(4)]


def small(folder, output, kind=GRPOConfig, **changes):
    given = {"steps": 1, "model": {"name": folder}, "data": {"train": ROWS}, "output_dir": output}
    given["reward"] = {"fn": lambda completion_ids: [float(np.mean(ids)) for ids in completion_ids], "workers": 1}
    given |= {"rollout": {"prompts_per_step": 2, "samples_per_prompt": 3, "max_new_tokens": 5}}
    return kind(**given | {"optim": {"lr": 1e-2}} | changes)


def test_a_section_is_laid_over_the_programs_own_defaults_or_over_a_recipe():
    assert SFTConfig(optim={"decay": "cosine"}).optim.lr == 1e-5
    config = GRPOConfig.from_recipe("gsm8k", optim={"lr": 2e-6}, data={"val": ["a.jsonl", ROWS]})
    assert (config.optim.lr, config.optim.warmup_updates, config.data.val) == (2e-6, 10, ("a.jsonl", "list2"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"optim": {"lr": "fast"}}, "`optim.lr` must be a number"),
        ({"rollout": {"temprature": 1}}, "the nearest is `rollout.temperature`"),
        ({"data": {"train": {"train": ROWS, "test": ROWS}}}, r"choose one of \['train', 'test'\]"),
        ({"data": {"train": iter(ROWS)}}, "`data.train` must be text"),
        ({"reward": {"fn": lambda completions, lock=threading.Lock(): []}}, "lambda runs in another process"),  # noqa: B008
    ],
)
def test_what_cannot_be_an_option_is_refused_by_key(given, message):
    with pytest.raises(UsageError, match=message):
        GRPOConfig(**given)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_example_trains_twice_in_one_process(checkpoint, tmp_path, ranks):
    script = ROOT / "examples" / "twice.py"
    on_ranks(ranks, runs.python, tmp_path, str(script), str(checkpoint("llama")))
    folders = checkpoint("llama"), tmp_path / "runs/8/hf", tmp_path / "runs/4/hf"
    first, second, third = (load_file(x / "model.safetensors")["lm_head.weight"] for x in folders)
    assert 0 < (second - first).abs().max() < 3e-5 > (third - second).abs().max() > 0
    for wanted in (8, 4):
        lines = tiny.read_lines(tmp_path / f"runs/{wanted}/metrics.jsonl")
        assert [line["mismatch/mult_prob_error"] < 1.001 and line["reward/variety"] < 0 for line in lines] == [True] * 2


def with_rows_of_its_own(folder, scratch):
    GRPO.train(small(folder, scratch, data={"train": ROWS[int(os.environ["RANK"]) :]}))


def test_ranks_with_different_rows_are_refused(checkpoint, tmp_path):
    with pytest.raises(UsageError, match=r"different rows for --data\.train: those of rank 1 on "):
        on_ranks(2, with_rows_of_its_own, checkpoint("llama"), tmp_path)


def one_after_another(folder, scratch):
    class Failing(GRPO):
        def advantages(self, groups, rewards):
            weights.append(weakref.ref(self.trainer._chunks[0].buffers[0]))  # noqa: SLF001
            return [1.0]

    class Echo(Environment):
        def step(self, message):
            return [], None, True

        def close(self, messages):
            return len(messages)

    weights = []
    before = (signal.getsignal(signal.SIGTERM), os.environ["WORLD_SIZE"])
    with pytest.raises(RunError, match="gave 1 values for 6 samples"):
        Failing.train(small(folder, scratch / "failed"))
    chats = datasets.Dataset.from_list(ROWS)
    taught = SFT.train(SFTConfig(steps=1, model={"name": folder}, data={"train": chats}, output_dir=scratch / "sft"))
    gc.collect()
    assert weights[0]() is None
    GRPO.train(small(taught / "hf", scratch / "env", reward={}, env={"name": Echo}))
    given = {"model": {"name": folder}, "data": {"val": [ROWS, chats]}, "rollout": {"max_new_tokens": 2}}
    results = evaluate(EvalConfig(**given, reward={"fn": lambda answer: [1.0] * len(answer)}, output_dir=scratch / "e"))
    assert before == (signal.getsignal(signal.SIGTERM), os.environ["WORLD_SIZE"])
    return results


def test_programs_follow_each_other_and_a_failure_and_free_their_models(checkpoint, tmp_path):
    results = on_ranks(1, one_after_another, checkpoint("llama"), tmp_path)[0]
    assert (results["rows"], results["accuracy"]["value"], results["metrics"]["dataset2/accuracy"]) == (8, 1, 1)
    assert tiny.read_lines(tmp_path / "env" / "metrics.jsonl")[0]["reward/env"] == 1
    assert yaml.safe_load((tmp_path / "env" / "config.yaml").read_text())["data"]["train"] == "list1"
    assert "Failed after step 0" in (tmp_path / "failed" / "report.html").read_text()


def with_own_parts(folder, scratch):
    class Config(GRPOConfig):
        has_reference = True

    class Own(GRPO):
        def advantages(self, groups, rewards):
            seen.extend([groups.batch, self.reference.logprobs(groups.batch)])
            return np.sin(np.arange(groups.batch.token_count))

        def loss(self, batch):
            return lambda scores: {"loss": -(scores.take(batch.per_token["advantages"]) * scores.logprobs).sum()}

    seen = []
    Own.train(small(folder, scratch, Config))
    return seen


def test_a_subclass_has_its_own_advantages_by_token_its_own_loss_and_the_reference(checkpoint, tmp_path):
    batch, reference = on_ranks(1, with_own_parts, checkpoint("llama"), tmp_path)[0]
    model = oracle.load(checkpoint("llama"))
    logprobs = oracle.scores(model, batch)[0]
    loss = -(torch.arange(len(logprobs)).sin() * logprobs).sum()
    loss.backward()
    (line,) = tiny.read_lines(tmp_path / "metrics.jsonl")
    torch.testing.assert_close(reference, logprobs.detach().float(), atol=1e-4, rtol=0)
    norm = torch.cat([each.grad.ravel() for each in model.parameters()]).norm()
    assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert line["mismatch/mult_prob_error"] < 1.001


def test_reinforce_plus_plus_scales_its_returns_over_the_tokens(checkpoint, tmp_path):
    script = ROOT / "examples" / "reinforce_pp.py"
    more = "--rollout.samples-per-prompt", 1, "--rollout.prompts-per-step", 6, "--steps", 1
    on_ranks(1, runs.python, tmp_path, str(script), *runs.flags(checkpoint("llama"), tmp_path, *more))
    samples = tiny.read_lines(tmp_path / "run" / "samples.jsonl")
    returns = np.repeat([x["reward"] for x in samples], [x["tokens"] for x in samples])  # the KL is still 0
    wanted = [(x["reward"] - returns.mean()) / returns.std() for x in samples]
    assert [x["advantage"] for x in samples] == pytest.approx(wanted, abs=1e-3)
