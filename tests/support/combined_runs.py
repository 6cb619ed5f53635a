"""Turns a case of the table of features into a tiny run, through flags and public names alone."""

import os
import signal
from dataclasses import dataclass

import numpy as np
import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

import spmd_rl
from spmd_rl import eval as evaluation

from support import combined_pictures, precisions, runs, tiny, users_code
from support.features import SUPERVISED, WITH_A_TOWER, WITH_EXPERTS

ROWS = 12
FIRST_SOURCE = 8  # of those rows, in a mixture
VAL_ROWS = 4
SAMPLES = 3
STEP_SIZES = (4, 3)  # at first, and after a resume
KINDS = ("plain", "hard", "odd", "plain")
RAISING_ROW = 3  # with --env.on-error fail. A validation has it too
OWN_MODELS_BATCH = spmd_rl.Batch((spmd_rl.Sequence.of([10, 11], [12, 13, 14]), spmd_rl.Sequence.of([20], [21, 22])))
OWN_MODELS_LR = 1e-4
LAYOUTS = {"one rank": {}, "dp": {}, **{name: {f"parallel.{name}": 2} for name in ("tp", "pp", "cp", "ep")}}
OBJECTIVES = {
    ("advantage", "maxrl"): {"advantage.scale": "mean"},
    ("advantage", "gdpo"): {"advantage.per-reward": []},
    ("objective", "sapo"): {"loss.objective": "sapo"},
    ("objective", "dppo"): {"loss.objective": "dppo-kl"},
    ("off-policy mask", True): {"loss.off-policy-threshold": 0.01},
}


def row_of(case, number, word):
    prompt = [{"role": "user", "content": f"{word} {number}." + " so" * (number % 3)}]
    if case["pictures"]:
        prompt = combined_pictures.with_pictures(prompt, number)
    reply = [{"role": "assistant", "content": "it is" + " so" * (number % 5)}]
    if case["algorithm"] == "sft":
        return {"prompt": prompt, "completion": reply}
    if case["algorithm"] in ("dpo", "reward_model"):
        return {"prompt": prompt, "chosen": reply, "rejected": [{"role": "assistant", "content": "no"}]}
    row = {"prompt": prompt, "kind": KINDS[number % len(KINDS)]}
    if case["on error"] and number == RAISING_ROW:
        row["kind"] = "raises"
    if case["teacher"] == "by source":
        row["data_source"] = row["kind"]
    return row


def data_options(case, folder):
    train = [row_of(case, number, "row") for number in range(ROWS)]
    val = [row_of(case, number, "val") for number in range(VAL_ROWS)]
    options = {"data.val": tiny.write_rows(folder / "val.jsonl", val)}
    if not case["mixture"]:
        return options | {"data.train": tiny.write_rows(folder / "train.jsonl", train)}
    first = tiny.write_rows(folder / "first.jsonl", train[:FIRST_SOURCE])
    second = tiny.write_rows(folder / "second.jsonl", train[FIRST_SOURCE:])
    return options | {"data.train": [first, second], "data.weights": [FIRST_SOURCE, ROWS - FIRST_SOURCE]}


def sampling_options(case, reward_model):
    """The options that a run and its evaluation share."""
    code = users_code.__file__
    options = {}
    if case["algorithm"] not in SUPERVISED:
        options["reward.fn"] = f"{code}:even_ids"
        options["reward.workers"] = 1
        options["rollout.stop"] = list("abcdefghijklm01234")  # so that turns end
        options["rollout.max-new-tokens"] = 120 if case["environment"] or case["agent"] else 6
    if case["tools"]:
        options["env.tools"] = f"{code}:double"
    if case["environment"]:
        options["env.name"] = f"{code}:TwoTurns"
    if case["agent"]:
        options["env.agent"] = f"{code}:two_calls"
    if case["agent"] == "schema":
        options["env.agent"] = f"{code}:two_calls_with_a_schema"
    if case["on error"]:
        options["env.on-error"] = "fail"
    if case["environment"] or case["agent"]:
        options["env.max-turns"] = 3
        if case["advantage"] == "maxrl":  # which takes no negative reward
            options["reward.fn"] = [f"{code}:even_ids", f"{code}:one"]
    if case["reward model"]:
        options["reward.model"] = reward_model
    if precisions.of(case).rounds_generator:
        options |= precisions.of(case).options
    return options


def options_of(case, folder, checkpoint, reward_model):
    if case["pictures"] and case["family"] in WITH_A_TOWER:
        checkpoint = combined_pictures.checkpoints(case["family"], folder)
        if case["reward model"]:
            reward_model = combined_pictures.write_reward_model(folder / "reward", case["layout"] == "cp")
    options = {"model.name": checkpoint(case["family"]), "output-dir": folder / "run", "epochs": 1, "optim.lr": 1e-3}
    options |= data_options(case, folder) | sampling_options(case, reward_model) | LAYOUTS[case["layout"]]
    options[size_flag(case)] = STEP_SIZES[0]
    if case["algorithm"] not in SUPERVISED:
        options |= {"rollout.samples-per-prompt": SAMPLES, "val.temperature": 0, "log.samples": -1}
    if case["teacher"] == "hint":
        options["teacher.hint"] = "kind"
    elif case["algorithm"] == "distill":
        options["teacher.name"] = checkpoint("llama3")
    if case["teacher"] == "by source":
        options["teacher.by-source"] = f"plain={checkpoint('qwen2')}"
    if case["own model"] == "frozen":  # the one that trains is a copy of the policy
        options["helper.name"] = checkpoint("llama3")
    for setting in case.items():
        options |= OBJECTIVES.get(setting, {})
    if case["hooks"]:  # neither flag has any effect within one epoch
        options["val.patience"] = 2
        if case["algorithm"] not in SUPERVISED:
            options["curriculum.drop-solved"] = 1
            options["curriculum.solved-reward"] = 1
    if case["pictures"] == "trained tower":
        options["model.train-vision"] = []
    options |= precisions.of(case).options
    if "precision" in case and case["family"] in WITH_EXPERTS and case["algorithm"] not in SUPERVISED:
        options["model.router-replay"] = []  # or a rounding error could send a token to another expert
    if case["lora"]:
        options["lora.rank"] = 4
    if case["critic adapter"]:
        options["critic.lora-rank"] = 4
    if case["lag"]:
        options["rollout.max-lag"] = 2
    return options


def size_flag(case):
    return "train.batch-size" if case["algorithm"] in SUPERVISED else "rollout.prompts-per-step"


def rank_count(case):
    return 1 if case["layout"] == "one rank" else 2


class OwnLikelihood(spmd_rl.Loss):
    def __init__(self, batch):
        self.count = max(batch.token_count, 1)

    def __call__(self, scores):
        return {"loss": -scores.logprobs.sum() / self.count}


@dataclass(frozen=True)
class HelperOptions:
    name: str | None = None


def with_own_model(base, trains):
    """Before each step, a second model reads the same batch. It logs its loss there, and may train on it."""

    @dataclass(frozen=True)
    class WithHelperConfig(base.Config):
        helper: HelperOptions = HelperOptions()

        def declare_models(self):
            optim = spmd_rl.OptimConfig(lr=OWN_MODELS_LR) if trains else None
            return [*super().declare_models(), spmd_rl.ModelSpec("helper", self.helper.name, optim=optim)]

    class WithHelper(base):
        Config = WithHelperConfig

        def step(self, number):
            if trains:
                helper = self.models.trained["helper"]
                loss = helper.forward_backward(OWN_MODELS_BATCH, OwnLikelihood(OWN_MODELS_BATCH))["loss"]
                helper.optim_step()
            else:
                loss = -float(self.models.logprobs("helper", OWN_MODELS_BATCH).mean())
            return super().step(number) | {"helper/loss": loss}

    return WithHelper


def with_hooks(base, samples):
    """Counts the steps in its own state. One that samples takes each step's rows backwards."""

    class WithHooks(base):
        def on_step(self, number, metrics):
            self.own_state["steps"] = self.own_state.get("steps", 0) + 1
            assert self.own_state["steps"] == number

    class Backwards(WithHooks):
        def choose_rows(self, step, proposed, rows, rng):
            assert any(rows.rewards(row) for row in range(ROWS)) == (step > 1)
            assert not any(rows.rewards(row) for row in proposed)
            return proposed[::-1]

    return Backwards if samples else WithHooks


def class_of(case, trained_rows):
    """A supervised run writes no samples, so its class adds the text of each row that it trains to `trained_rows`."""
    algorithm = class_with_one_model(case, trained_rows)
    if case["hooks"]:
        algorithm = with_hooks(algorithm, samples=case["algorithm"] not in SUPERVISED)
    if case["own model"]:
        return with_own_model(algorithm, trains=case["own model"] == "trained")
    return algorithm


def class_with_one_model(case, trained_rows):
    class OwnStep(spmd_rl.OnPolicy):
        """Imitates each group's best sample, and calls none of the guards."""

        name = "own_step"

        def step(self, number):
            groups = self.rollouts.collect(number)
            self.log_samples(number, groups)
            best = np.nan_to_num(groups.rewards, nan=-np.inf).argmax(1)
            batch = groups.batch.select(np.arange(len(best)) * groups.size + best)
            loss = OwnLikelihood(batch) if case["own loss"] else spmd_rl.LikelihoodLoss(batch)
            with self.models.training():
                self.trainer.forward_backward(batch, loss)
                return groups.metrics() | self.trainer.optim_step()

    if case["algorithm"] == "own step":
        return OwnStep
    base = getattr(spmd_rl, runs.ALGORITHMS[case["algorithm"]])

    class Reinforce(base):
        def loss(self, batch):
            advantages = batch.per_token["advantages"]
            count = max(batch.token_count, 1)
            return lambda scores: {"loss": -(scores.take(advantages) * scores.logprobs).sum() / count}

    class Watched(base):
        def loss(self, batch):
            for sequence in batch.sequences[:: batch.together]:
                text = "".join(tiny.VOCABULARY[each] for each in sequence.tokens if each < len(tiny.VOCABULARY))
                if "row " in text:
                    trained_rows.append(int(text.partition("row ")[2].partition(".")[0]))
            return OwnLikelihood(batch) if case["own loss"] else super().loss(batch)

    if case["algorithm"] in SUPERVISED:
        return Watched
    return Reinforce if case["own loss"] else base


def train(algorithm, options):
    algorithm.train(algorithm.options(runs.spelled(options)))


def run_case(case, options, folder):
    """On every rank: train, with a stop after the first step if the case has one, and evaluate the final model."""
    trained_rows = []
    algorithm = class_of(case, trained_rows)
    if case["resume"]:
        stopper = register_optimizer_step_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(spmd_rl.Stopped):
            train(algorithm, options)
        stopper.remove()
        options = options | {size_flag(case): STEP_SIZES[1]}
    train(algorithm, options)
    if case["algorithm"] not in SUPERVISED:
        own = {"model.name": folder / "run" / "hf", "data.val": options["data.val"], "output-dir": folder / "eval"}
        shared = sampling_options(case, options.get("reward.model"))
        spmd_rl.evaluate(evaluation.options(runs.spelled(shared | own)))
    return trained_rows
