"""Every pair of features works together under the same checks, or is refused by name. See support/features.py.

A few of the runs have every feature between them. The others are `slow`.
"""

import json
import shutil
from collections import Counter
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerFast

from spmd_rl import Batch, Sequence, UsageError

from support import combined_pictures, combined_runs, features, oracle, precisions, runs, tiny, users_code
from support.combined_runs import FIRST_SOURCE, ROWS, SAMPLES, STEP_SIZES, VAL_ROWS
from support.ranks import on_ranks
from support.seeing import Pixels

CASES = features.covering_cases()
QUICK = features.quick_cases(CASES)
ROUNDED = precisions.covering_cases(CASES)


@pytest.fixture(scope="module")
def reward_model(checkpoint, tmp_path_factory):
    torch.manual_seed(1)
    folder = tmp_path_factory.mktemp("reward")
    model = AutoModelForSequenceClassification.from_pretrained(checkpoint("qwen3"), num_labels=1, pad_token_id=0)
    model.save_pretrained(folder)
    PreTrainedTokenizerFast.from_pretrained(checkpoint("qwen3")).save_pretrained(folder)
    return folder


def test_the_runs_and_the_refusals_cover_every_pair():
    covered = set().union(*map(features.pairs_of, CASES))
    assert covered.isdisjoint(features.REFUSED)
    assert covered | features.REFUSED.keys() | features.UNWRITABLE == features.all_pairs()


@pytest.mark.parametrize("pair", features.REFUSED, ids=lambda pair: features.name_of(sorted(pair, key=str)))
def test_a_pair_that_cannot_work_is_refused_by_name(pair, checkpoint, reward_model, tmp_path, capsys):
    case = features.plain_case(pair)
    flags = runs.spelled(combined_runs.options_of(case, tmp_path, checkpoint, reward_model))
    algorithm = combined_runs.class_of(case, [])
    with pytest.raises((UsageError, SystemExit)) as refusal:
        algorithm.train(algorithm.options([*flags, "--dry-run"]))
    message = str(refusal.value) + capsys.readouterr().err
    assert [flag for flag in features.REFUSED[pair] if flag not in message] == []


@pytest.mark.parametrize("case", precisions.refused_cases(), ids=lambda case: features.name_of(case.items()))
def test_what_cannot_go_with_a_precision_is_refused_by_name(case, checkpoint, reward_model, tmp_path, capsys):
    flags = runs.spelled(combined_runs.options_of(case, tmp_path, checkpoint, reward_model))
    algorithm = combined_runs.class_of(case, [])
    with pytest.raises((UsageError, SystemExit)) as refusal:
        algorithm.train(algorithm.options([*flags, "--dry-run"]))
    (option,) = precisions.of(case).options
    assert f"--{option}" in str(refusal.value) + capsys.readouterr().err


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES + ROUNDED],
    ids=lambda case: features.name_of(case.items()),
)
def test_features_work_together(case, checkpoint, reward_model, tmp_path):
    options = combined_runs.options_of(case, tmp_path, checkpoint, reward_model)
    trained_rows = on_ranks(combined_runs.rank_count(case), combined_runs.run_case, case, options, tmp_path)[0]
    _, *steps = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    later_size = STEP_SIZES[case["resume"]]
    assert [line["step"] for line in steps] == list(range(1, 2 + -(-(ROWS - STEP_SIZES[0]) // later_size)))
    assert steps[-1]["val/rows"] == VAL_ROWS
    assert max(line["grad_norm"] for line in steps) > 0
    assert not any(line["skipped_updates"] for line in steps)
    if case["own model"]:
        assert_the_own_model_is_hugging_faces(case, options, steps)

    if case["algorithm"] in features.SUPERVISED:
        assert sorted(trained_rows) == list(range(ROWS))
        if case["pictures"]:
            assert_validation_is_that_from_pixels(case, options, steps[-1], tmp_path)
        elif case["algorithm"] == "reward_model":
            assert_validation_is_the_final_scorers(case, options, steps[-1], tmp_path)
        else:
            assert_validation_is_the_final_models(case, steps[-1], tmp_path)
        return
    samples = tiny.read_lines(tmp_path / "run" / "samples.jsonl")
    assert Counter(map(row_of, samples)) == dict.fromkeys(range(ROWS), SAMPLES)
    for line in steps:
        assert_each_sample_is_accounted_for(case, line, [each for each in samples if each["step"] == line["step"]])
    assert_the_mismatch_is_measured_and_small(case, steps)
    assert_validation_equals_eval(case, steps[-1], tmp_path)


def rehearse_case(case, options):
    combined_runs.train(combined_runs.class_of(case, []), options | {"rehearse": [], "plan.gpus": 4})


@pytest.mark.slow
@pytest.mark.parametrize("case", QUICK, ids=lambda case: features.name_of(case.items()))
def test_every_feature_can_be_rehearsed_but_lag(case, checkpoint, reward_model, tmp_path):
    options = combined_runs.options_of(case, tmp_path, checkpoint, reward_model)
    if case["lag"]:
        with pytest.raises(UsageError, match=r"--rehearse cannot go with --rollout\.max-lag"):
            rehearse_case(case, options)
        del options["rollout.max-lag"]
    on_ranks(1, rehearse_case, case, options)
    assert {path.name for path in (tmp_path / "run").iterdir()} == {"logs", "rehearsal.json"}
    measured = json.loads((tmp_path / "run" / "rehearsal.json").read_text())["measured"]
    trained = {"policy": True, "critic": case["algorithm"] == "ppo", "helper": case["own model"] == "trained"}
    assert measured["parameter_bytes"].keys() == {role for role, is_trained in trained.items() if is_trained}
    assert measured["seconds_by_phase"]["train"] > 0
    assert ("generate" in measured["seconds_by_phase"]) == (case["algorithm"] not in features.SUPERVISED)
    assert any(exchange["kind"] == "reduce_scatter" for exchange in measured["exchanges"])


def tools_shown_to_the_reward_model(case, options):
    from spmd_rl.rewards.model import RewardReader

    read = RewardReader.sequence
    shown = []

    def note(reader, question, reply, *more):
        if not isinstance(reply, str):  # an episode, and not the trial of a row
            shown.append([tool["function"]["name"] for tool in question.tools])
        return read(reader, question, reply, *more)

    RewardReader.sequence = note
    algorithm = combined_runs.class_of(case, [])
    algorithm.train(algorithm.options(runs.spelled(options)))
    return shown


def test_a_reward_model_is_shown_an_episodes_tools(checkpoint, reward_model, tmp_path):
    case = features.plain_case(features.pair(("tools", True), ("reward model", True)))
    options = combined_runs.options_of(case, tmp_path, checkpoint, reward_model)
    (shown,) = on_ranks(1, tools_shown_to_the_reward_model, case, options)
    assert len(shown) >= ROWS
    assert shown == [["double"]] * len(shown)


def assert_the_own_model_is_hugging_faces(case, options, steps):
    """A frozen one stays so. One that trains follows torch's Adam, also across a resume."""
    folder = options.get("helper.name", options["model.name"])
    model = Pixels(folder).model if case["pictures"] else oracle.load(folder)
    adam = torch.optim.Adam(model.parameters(), lr=combined_runs.OWN_MODELS_LR)
    for line in steps:
        loss = -oracle.scores(model, combined_runs.OWN_MODELS_BATCH)[0].mean()
        assert line["helper/loss"] == pytest.approx(loss.item(), abs=precisions.trainer_bound(case))
        if case["own model"] == "trained":
            adam.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            adam.step()
    if case["own model"] == "frozen":
        assert [line["helper/loss"] for line in steps] == pytest.approx([steps[0]["helper/loss"]] * len(steps))


def row_of(sample):
    return sample["row"] + (FIRST_SOURCE if sample.get("source") == "second" else 0)


def assert_each_sample_is_accounted_for(case, line, samples):
    """It has its rewards' sum, has failed, or is counted as missing."""
    has_episode_rewards = case["environment"] or case["agent"]
    finished = []
    failed = []
    for sample in samples:
        if has_episode_rewards and combined_runs.KINDS[row_of(sample) % 4] == "hard":
            assert sample["finish_reason"] in ("max_turns", "length")
        raises = has_episode_rewards and case["on error"] and row_of(sample) == combined_runs.RAISING_ROW
        if raises:
            assert sample["failed"]
        if has_episode_rewards and sample["failed"]:
            assert sample["finish_reason"] in (("error", "length") if raises else ("max_turns", "length"))
            failed.append(sample["reward"])
            continue
        parts = [part for part in sample["rewards"].values() if part is not None]
        if has_episode_rewards:
            assert sample["rewards"]["env"] == users_code.FINISHED
        if case["reward model"]:
            assert sample["rewards"]["model"] is not None
        if parts:
            assert sample["reward"] == pytest.approx(sum(parts))
            finished.append(sample["reward"])
        elif sample["reward"] is not None:  # an episode of tools that was cut off, and that no function has scored
            assert (sample["failed"], sample["reward"]) == (True, 0)
            finished.append(0)

    if has_episode_rewards:
        assert line["env/failed"] == pytest.approx(len(failed) / len(samples))
        assert all(lower <= higher for lower in failed for higher in finished)
    assert line["reward/missing"] == len(samples) - len(finished) - len(failed)
    assert line["reward/mean"] == pytest.approx(fmean(finished + failed))


def assert_the_mismatch_is_measured_and_small(case, steps):
    """Under lag a step may train no token that it has sampled itself, but the first always does."""
    for line in steps:
        if case["lag"] and line["step"] > 1 and line["lag/fresh"] == 0:
            assert line["mismatch/mult_prob_error"] is None
        else:
            assert 1 <= line["mismatch/mult_prob_error"] + 1e-9 < precisions.mismatch_bound(case)


def assert_validation_equals_eval(case, line, folder):
    validated = [each for each in tiny.read_lines(folder / "run" / "val_samples.jsonl") if each["step"] == line["step"]]
    evaluated = tiny.read_lines(folder / "eval" / "samples.jsonl")
    assert len(validated) == VAL_ROWS
    pairs = list(zip(validated, evaluated, strict=True))
    if precisions.of(case).rounds_generator:  # another layout may round a near tie the other way
        pairs = [(ours, theirs) for ours, theirs in pairs if ours["completion"] == theirs["completion"]]
        assert len(pairs) >= VAL_ROWS / 2
    score_bound = precisions.trainer_bound(case, 1e-5) if case.get("precision") == "fp16" else 1e-5
    for ours, theirs in pairs:
        assert (ours["completion"], ours["finish_reason"]) == (theirs["completion"], theirs["finish_reason"])
        score = ours["rewards"].pop("model", None)  # which another layout rounds differently
        assert theirs["rewards"].pop("model", None) == pytest.approx(score, abs=score_bound)
        assert ours["rewards"] == theirs["rewards"]
    if len(pairs) < VAL_ROWS:
        return
    metrics = json.loads((folder / "eval" / "eval.json").read_text())["metrics"]
    assert line["val/reward"] == pytest.approx(
        metrics["reward/mean"], abs=score_bound if case["reward model"] else None
    )
    assert line["val/reward/missing"] == metrics["reward/missing"]


def assert_validation_is_that_from_pixels(case, options, line, folder):
    rows = tiny.read_lines(folder / "val.jsonl")
    is_dpos_loss = case["algorithm"] == "dpo" and not case["own loss"]
    sides = ["chosen"] if is_dpos_loss else [side for side in rows[0] if side != "prompt"]
    chats = [(row["prompt"], row[side]) for row in rows for side in sides]
    if case["algorithm"] != "reward_model":
        loss = -combined_pictures.reply_logprobs(folder / "run" / "hf", chats).mean().item()
        assert line["val/sft_loss" if is_dpos_loss else "val/loss"] == pytest.approx(
            loss, abs=precisions.trainer_bound(case)
        )
        return
    values = combined_pictures.reply_values(folder / "run" / "hf", options["model.name"], chats, folder)
    if case["own loss"]:
        assert line["val/loss"] == pytest.approx(
            -fmean(value for each in values for value in each), abs=precisions.trainer_bound(case)
        )
    else:
        scores = [each[-1] for each in values]
        assert line["val/margin"] == pytest.approx(
            fmean(scores[::2]) - fmean(scores[1::2]), abs=precisions.trainer_bound(case)
        )


def assert_validation_is_the_final_scorers(case, options, line, folder):
    """Not every family has a classifier in transformers, so its language model gets the weights of hf/."""
    final = shutil.copytree(folder / "run" / "hf", folder / "final")
    shutil.copy(options["model.name"] / "config.json", final)
    trunk = oracle.load(final).base_model
    head = load_file(final / "model.safetensors")["score.weight"][0].float()
    tokenizer = PreTrainedTokenizerFast.from_pretrained(final)
    scores = []
    all_values = []
    for row in tiny.read_lines(folder / "val.jsonl"):
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
        for side in ("chosen", "rejected"):
            ids = tokenizer.apply_chat_template(row["prompt"] + row[side], return_dict=False)
            values = (trunk(torch.tensor([ids]), use_cache=False).last_hidden_state[0] @ head).tolist()
            scores.append(values[-1])
            all_values += [*values[len(prompt) - 1 : -2], values[-1]]  # before each token of the reply, and at the end
    if case["own loss"]:
        assert line["val/loss"] == pytest.approx(-fmean(all_values), abs=precisions.trainer_bound(case))
    else:
        assert line["val/margin"] == pytest.approx(
            fmean(scores[::2]) - fmean(scores[1::2]), abs=precisions.trainer_bound(case)
        )


def assert_validation_is_the_final_models(case, line, folder):
    """`eval` only samples, so transformers scores the validation's replies with hf/."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder / "run" / "hf")  # Qwen2's class drops our spaces
    is_dpos_loss = case["algorithm"] == "dpo" and not case["own loss"]
    sequences = []
    for row in tiny.read_lines(folder / "val.jsonl"):
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
        for side in ["chosen"] if is_dpos_loss else row.keys() - {"prompt"}:
            reply = tokenizer.encode(row[side][0]["content"], add_special_tokens=False)
            sequences.append(Sequence.of(prompt, [*reply, tiny.END_OF_TURN]))
    logprobs, _ = oracle.scores(oracle.load(folder / "run" / "hf"), Batch(tuple(sequences)))
    assert line["val/sft_loss" if is_dpos_loss else "val/loss"] == pytest.approx(
        -logprobs.mean().item(), abs=precisions.trainer_bound(case)
    )
