"""Steps that do not wait for their slowest episodes."""

import asyncio
import collections
import signal
import time

import numpy as np
import pytest

from spmd_rl.errors import RunError

from support import runs, tiny
from support.lag import drawn, results, train_recording
from support.ranks import on_ranks

ROWS, STEPS, PROMPTS, SIZE = 12, 3, 4, 2
CODE = """
import json, pathlib, random, time, urllib.request

here = pathlib.Path(__file__).parent

def note_start(row):
    with (here / "starts").open("a") as file:
        file.write(f"{row['number']}\\n")

class Talk:
    def __init__(self, row):
        self.row, self.turns_left = row, random.randint(1, 3)

    def step(self, message):
        if not hasattr(self, "has_begun"):
            self.has_begun = note_start(self.row)
        self.turns_left -= 1
        return f"say {random.randrange(99)}", len(message["content"]) % 3, not self.turns_left

def talk(row, base_url, api_key):
    note_start(row)
    messages = list(row["prompt"])
    for _ in range(random.randint(1, 3)):
        body = json.dumps({"messages": messages, "max_tokens": 60}).encode()
        request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
        reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "more"}]
    return len(reply) % 3

def is_the_straggler():
    try:
        (here / "straggler").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True

def wait_for_the_trainer():
    while not (here / "training").exists():
        time.sleep(0.05)

class Straggler:
    def __init__(self, row):
        self.kind = row["kind"]

    def step(self, message):
        if is_the_straggler():
            wait_for_the_trainer()
            if self.kind == "raises":
                raise KeyError("while the trainer has the device")
            time.sleep(600)
        return [], 1.0, True
"""
WITH_A_CLIENT = """
import json, openai
from mine import here, is_the_straggler, wait_for_the_trainer

def impatient(row, base_url, api_key):
    client = openai.OpenAI(timeout=4, max_retries=0)
    streams = row["kind"] == "streams"
    is_late = is_the_straggler()
    if is_late:
        wait_for_the_trainer()
    reply = client.chat.completions.create(model="x", messages=row["prompt"], max_tokens=5, stream=streams)
    list(reply)
    return float(is_late)

def streams_a_schema(row, base_url, api_key):
    texts = [word * (20 if row["number"] % 3 == 0 else 1) for word in ("double", "triple")]
    form = {"type": "json_schema", "json_schema": {"name": "text", "schema": {"enum": texts}}}
    chat = openai.OpenAI().chat.completions
    chunks = chat.create(model="x", messages=row["prompt"], response_format=form, stream=True)
    return texts.index(json.loads("".join(chunk.choices[0].delta.content or "" for chunk in chunks)))
"""
PLAYERS = {"environment": ("--env.name", "Talk"), "agent": ("--env.agent", "talk")}


@pytest.fixture(scope="module")
def flags(checkpoint):
    """A random model ends a turn with about one token in thirty, so their lengths vary widely."""

    def into(scratch, flag, name, *more, kind="", model="qwen3", file="mine.py"):
        scratch.mkdir(exist_ok=True)
        (scratch / "mine.py").write_text(CODE)
        (scratch / "client.py").write_text(WITH_A_CLIENT)
        rows = [
            {"prompt": [{"role": "user", "content": f"row {number}"}], "number": number, "kind": kind}
            for number in range(ROWS + 1)
        ]
        own = {"model.name": checkpoint(model), "output-dir": scratch / "run", "steps": STEPS, "optim.lr": 0}
        own |= {"data.train": tiny.write_rows(scratch / "rows.jsonl", rows[:ROWS]), "data.max-prompt-tokens": 60}
        own |= {"data.val": tiny.write_rows(scratch / "val.jsonl", rows[ROWS:]), "val.every": 1}
        own |= {"rollout.prompts-per-step": PROMPTS, "rollout.samples-per-prompt": SIZE, "log.samples": -1}
        own |= {"rollout.max-new-tokens": 300, "rollout.max-lag": 2}
        return [*runs.spelled(own), flag, f"{scratch / file}:{name}", *more]

    return into


def train_with_prompt_players(flags):
    """The engine waits until every episode has asked for its next turn.

    On a busy host it could else be idle each time that a rollout ends, and then no turn would be interrupted.
    """
    from spmd_rl.rollout.episodes import EpisodeDriver

    let_advance = EpisodeDriver._let_episodes_advance  # noqa: SLF001

    async def wait_for_all(driver, *args):
        await let_advance(driver, *args)
        while len(driver._turns._waiting) < len(driver._playing):  # noqa: SLF001
            await asyncio.sleep(0.001)

    EpisodeDriver._let_episodes_advance = wait_for_all  # noqa: SLF001
    return train_recording(flags)


def assert_each_row_is_trained_once(samples):
    assert collections.Counter(sample["row"] for sample in samples) == dict.fromkeys(range(ROWS), SIZE)


@pytest.mark.parametrize(
    ("player", "ranks", "more"),
    [
        ("environment", 1, ""),
        pytest.param("environment", 2, "--env.episodes-per-process 5 --env.concurrency 5", marks=pytest.mark.slow),
        pytest.param("agent", 2, "--parallel.tp 2", marks=pytest.mark.slow),
        pytest.param("agent", 1, "--env.episodes-per-process 5", marks=pytest.mark.slow),
    ],
)
def test_at_rate_0_it_trains_the_very_episodes_of_a_run_without_lag(flags, tmp_path, player, ranks, more):
    on_ranks(1, runs.train, flags(tmp_path / "plain", *PLAYERS[player], "--rollout.max-lag", 0))
    seen = on_ranks(ranks, train_with_prompt_players, flags(tmp_path / "lag", *PLAYERS[player], *more.split()))[0]
    plain_lines, plain_samples = results(tmp_path / "plain")
    lines, samples = results(tmp_path / "lag")
    assert drawn(samples) == drawn(plain_samples)
    assert [line["val/reward"] for line in lines] == [line["val/reward"] for line in plain_lines]
    assert_each_row_is_trained_once(samples)
    starts = [sorted((tmp_path / run / "starts").read_text().split()) for run in ("plain", "lag")]
    assert starts[0] == starts[1]  # none was played twice

    assert 1 <= max(line.get("lag/max", 0) for line in lines) <= 2
    assert_logprobs_are_the_trainers_also_in_an_interrupted_turn(seen)


def assert_logprobs_are_the_trainers_also_in_an_interrupted_turn(seen):
    has_split_turn = False
    for batch, logprobs in seen:
        np.testing.assert_allclose(batch.per_token["sampled_logprobs"], logprobs, atol=1e-4)
        for sequence, ages in zip(batch.sequences, np.split(batch.per_token["age"], batch.offsets[1:-1]), strict=True):
            are_neighbours = np.diff(np.flatnonzero(sequence.trained)) == 1
            has_split_turn |= (np.diff(ages)[are_neighbours] < 0).any()
    assert has_split_turn


@pytest.mark.slow
def test_an_interrupted_turn_keeps_its_schema_and_its_stream(flags, tmp_path):
    model = tiny.write_talker(tmp_path / "model", ["double triple"])
    given = flags(tmp_path, "--env.agent", "streams_a_schema", "--model.name", model, file="client.py")
    (seen,) = on_ranks(1, train_with_prompt_players, [*given, "--data.val", "None"])
    assert_logprobs_are_the_trainers_also_in_an_interrupted_turn(seen)
    assert all(sequence.masks for batch, _ in seen for sequence in batch.sequences)
    assert_each_row_is_trained_once(list(results(tmp_path))[1])


@pytest.mark.slow
def test_with_updates_further_rounds_and_shared_experts_the_fresh_tokens_have_no_mismatch(flags, tmp_path):
    more = "--optim.lr", 3e-3, "--advantage.sampling-rounds", 2, "--parallel.ep", 2
    on_ranks(2, runs.train, flags(tmp_path, *PLAYERS["environment"], *more, model="moe"))
    (_, *steps), _ = results(tmp_path)
    assert all(1 <= line["mismatch/mult_prob_error"] < 1.001 for line in steps)
    assert any(0 < line["lag/fresh"] < 1 for line in steps)


@pytest.mark.slow
def test_after_a_kill_the_unfinished_episodes_start_again_and_no_row_is_lost(flags, tmp_path):
    given = flags(tmp_path, *PLAYERS["environment"], "--checkpoint.every", 1)
    with pytest.raises(AssertionError, match="died with status -9"):
        on_ranks(1, runs.train_until, given, "update", signal.SIGKILL, 2)
    on_ranks(2, runs.train, given)
    on_ranks(1, runs.train, flags(tmp_path / "plain", *PLAYERS["environment"], "--rollout.max-lag", 0))
    _, samples = results(tmp_path)
    assert_each_row_is_trained_once(samples)
    assert drawn(samples) == drawn(list(results(tmp_path / "plain"))[1])


def train_with_a_slow_first_update(flags, scratch, seconds):
    from spmd_rl.trainer.megatron import Trainer

    optim_step = Trainer.optim_step

    def slowly(trainer):
        if not (scratch / "training").exists():
            (scratch / "training").touch()
            time.sleep(seconds)
        return optim_step(trainer)

    Trainer.optim_step = slowly
    runs.train([*flags, "--data.val", "None"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["waits", "streams"])
def test_a_call_that_comes_while_the_trainer_has_the_device_meets_no_timeout(flags, tmp_path, kind):
    given = flags(tmp_path, "--env.agent", "impatient", "--env.timeout", 15, kind=kind, file="client.py")
    on_ranks(1, train_with_a_slow_first_update, given, tmp_path, 20)
    _, samples = results(tmp_path)
    assert_each_row_is_trained_once(samples)
    (late,) = (sample for sample in samples if sample["reward"] == 1)
    assert (late["turns"], late["step"] > 1) == (1, True)
    assert not any(sample["failed"] for sample in samples)


@pytest.mark.slow
def test_an_episode_that_hangs_holds_up_no_step_until_it_is_due_and_then_times_out(flags, tmp_path):
    given = flags(tmp_path, "--env.name", "Straggler", "--env.timeout", 15, kind="hangs")
    on_ranks(1, train_with_a_slow_first_update, given, tmp_path, 0)
    _, samples = results(tmp_path)
    assert_each_row_is_trained_once(samples)
    assert [sample["step"] for sample in samples if sample["finish_reason"] == "timeout"] == [STEPS]


@pytest.mark.slow
def test_an_exception_between_two_rollouts_stops_the_run(flags, tmp_path):
    given = flags(tmp_path, "--env.name", "Straggler", kind="raises")
    with pytest.raises(RunError, match="KeyError: 'while the trainer has the device'"):
        on_ranks(2, train_with_a_slow_first_update, given, tmp_path, 1)
