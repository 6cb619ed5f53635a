"""Steps that do not wait for the tail, and engines that take over each other's queues."""

import collections
import functools
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch.distributed as dist

from spmd_rl.errors import RunError, UsageError

from support import mostly_slow, oracle, runs, tiny
from support.lag import drawn, results, train_recording
from support.ranks import on_ranks, printed

ROWS, STEPS, PROMPTS, SIZE = 12, 6, 4, 2  # two epochs


@pytest.fixture(scope="module")
def flags(checkpoint):
    """A random model ends a sample with about one token in thirty, so their lengths vary widely."""

    def into(scratch, *more, name="qwen3"):
        scratch.mkdir(exist_ok=True)
        own = {"steps": STEPS, "rollout.prompts-per-step": PROMPTS, "rollout.samples-per-prompt": SIZE}
        own |= {"rollout.max-new-tokens": 90, "rollout.max-lag": 2, "checkpoint.every": 2, "optim.lr": 0}
        return runs.flags(checkpoint(name), scratch, *runs.spelled(own), *more, rows=ROWS)

    return into


@pytest.fixture(scope="module")
def on_policy(flags, tmp_path_factory):
    on_ranks(1, runs.train, flags(scratch := tmp_path_factory.mktemp("on-policy"), "--rollout.max-lag", 0))
    return drawn(list(results(scratch))[1])


@pytest.mark.parametrize(("ranks", "lag", "layout"), [(1, 2, ""), (2, 1, ""), (2, 2, "--parallel.tp 2")])
def test_at_rate_0_it_trains_the_very_samples_of_a_run_without_lag(flags, on_policy, tmp_path, ranks, lag, layout):
    seen = on_ranks(ranks, train_recording, flags(tmp_path, "--rollout.max-lag", lag, *layout.split()))[0]
    lines, samples = results(tmp_path)
    assert drawn(samples) == on_policy
    assert collections.Counter(sample["row"] for sample in samples) == dict.fromkeys(range(ROWS), 2 * SIZE)
    assert collections.Counter(sample["step"] for sample in samples) == dict.fromkeys(range(1, 7), PROMPTS * SIZE)
    assert 1 <= max(line["lag/max"] for line in lines) <= lag
    for batch, logprobs in seen:
        np.testing.assert_allclose(batch.per_token["sampled_logprobs"], logprobs, atol=1e-4)
    ages = [ages for batch, _ in seen for ages in np.split(batch.per_token["age"], batch.offsets[1:-1])]
    assert any(each[0] > each[-1] for each in ages)  # a sample did go on in a later step


def test_each_token_keeps_its_own_logprob_and_only_fresh_ones_count_as_mismatch(checkpoint, flags, tmp_path):
    (seen,) = on_ranks(1, train_recording, flags(tmp_path, "--optim.lr", 3e-3, "--steps", 3))
    lines, _ = results(tmp_path)
    batch, now = seen[1]
    ages, sampled = batch.per_token["age"], batch.per_token["sampled_logprobs"]
    first = oracle.scores(oracle.load(checkpoint("qwen3")), batch)[0].detach().numpy()
    np.testing.assert_allclose(sampled, np.where(ages == 1, first, now), atol=1e-4)
    assert np.abs(first - now)[ages == 1].mean() > 0.3
    assert lines[1]["lag/fresh"] == pytest.approx(np.mean(ages == 0))
    assert lines[1]["mismatch/mult_prob_error"] == pytest.approx(np.exp(np.abs(now - sampled)[ages == 0]).mean())
    assert lines[1]["importance_clip_fraction"] == pytest.approx(np.mean(np.exp(now - sampled) > 2))
    assert lines[1]["importance_clip_fraction"] > 0


def test_it_goes_with_several_updates_further_rounds_and_engines_that_share_experts(flags, tmp_path):
    more = "--optim.lr", 3e-3, "--updates-per-step", 4, "--advantage.sampling-rounds", 2, "--parallel.ep", 2
    on_ranks(2, runs.train, flags(tmp_path, *more, "--steps", 3, name="moe"))
    lines, _ = results(tmp_path)
    assert all(1 <= line["mismatch/mult_prob_error"] < 1.001 for line in lines)
    assert 0 < lines[1]["lag/fresh"] < 1


def test_a_killed_run_resumes_with_no_sample_lost_or_repeated(flags, tmp_path):
    on_ranks(1, runs.train, flags(tmp_path / "whole", "--optim.lr", 1e-3))
    killed = flags(tmp_path / "killed", "--optim.lr", 1e-3)
    for update in (3, 4):  # in steps 3 and 6
        with pytest.raises(AssertionError, match="died with status -9"):
            on_ranks(1, runs.train_until, killed, "update", signal.SIGKILL, update)
    on_ranks(1, runs.train, killed)
    runs.assert_same_run(tmp_path / "killed" / "run", tmp_path / "whole" / "run")


def test_what_a_failed_step_leaves_goes_on_in_another_layout_and_with_other_options(flags, on_policy, tmp_path):
    with pytest.raises(RunError, match="no space"):
        on_ranks(1, train_until_the_samples_of, flags(tmp_path / "same"), 4)
    shutil.copytree(tmp_path / "same", tmp_path / "other")
    on_ranks(2, runs.train, flags(tmp_path / "same", "--rollout.max-lag", 0))
    assert "resumed after step 3" in printed()
    assert drawn(list(results(tmp_path / "same"))[1]) == on_policy
    on_ranks(1, runs.train, flags(tmp_path / "other", "--rollout.max-new-tokens", 5))
    assert "2 unfinished groups start again" in printed()
    _, samples = results(tmp_path / "other")
    assert collections.Counter(sample["row"] for sample in samples) == dict.fromkeys(range(ROWS), 2 * SIZE)
    assert max(sample["tokens"] for sample in samples if sample["step"] > 3) == 5


@pytest.fixture(scope="module")
def stopped(flags, tmp_path_factory):
    """After its first step, with unfinished groups in its checkpoint."""
    scratch = tmp_path_factory.mktemp("stopped")
    with pytest.raises(RunError, match="no space"):
        on_ranks(1, train_until_the_samples_of, flags(scratch), 2)
    return scratch / "run"


def resumed_samples(stopped, flags):
    """Those of the later steps, once the run has completed its two epochs with every row's groups."""
    folder = shutil.copytree(stopped, flags[flags.index("--output-dir") + 1])
    flags = list(flags)
    while "--steps" in flags:
        at = flags.index("--steps")
        flags[at : at + 2] = ["--epochs", "2"]
    on_ranks(1, runs.train, flags)
    samples = tiny.read_lines(Path(folder) / "samples.jsonl")
    groups = {(sample["step"], sample["group"], sample["row"]) for sample in samples}
    assert collections.Counter(row for _, _, row in groups) == dict.fromkeys(range(ROWS), 2)
    return [sample for sample in samples if sample["step"] > 1]


def test_unfinished_groups_start_again_under_a_new_stop_text(flags, stopped, tmp_path):
    letters = list("abcdefghijklm")
    samples = resumed_samples(stopped, flags(tmp_path, "--rollout.stop", *letters, "--rollout.prompts-per-step", 7))
    assert "2 unfinished groups start again" in printed()
    assert not any(letter in sample["completion"][:-1] for sample in samples for letter in letters)


def test_unfinished_groups_start_again_in_an_environment_with_other_sizes(flags, stopped, tmp_path):
    (tmp_path / "env.py").write_text(
        "from spmd_rl import Environment\n"
        "class Seven(Environment):\n"
        "    def step(self, message):\n"
        "        return [], 7.0, True\n"
        "    def close(self, messages):\n"
        "        return 1.0\n"
    )
    given = {"env.name": f"{tmp_path / 'env.py'}:Seven", "rollout.max-lag": 0, "rollout.prompts-per-step": 9}
    samples = resumed_samples(stopped, flags(tmp_path, *runs.spelled(given)))
    assert "2 unfinished groups start again" in printed()
    assert all(sample["rewards"]["env"] >= 1 for sample in samples)


def test_unfinished_groups_go_on_in_smaller_steps(flags, stopped, tmp_path):
    resumed_samples(stopped, flags(tmp_path, "--rollout.prompts-per-step", 3, "--rollout.max-lag", 1, "--seed", 5))
    assert "start again" not in printed()
    lines, _ = results(tmp_path)
    assert [line["step"] for line in lines] == [*range(1, 9)]
    assert max(line["lag/max"] for line in lines) == 1


def count_rows_read_to_resume(flags):
    """Until the run is ready for its next step."""
    from spmd_rl.data.dataset import Dataset
    from spmd_rl.grpo import GRPO

    read = Dataset.__getitem__
    rows = []

    def reading(dataset, index):
        rows.append(index)
        return read(dataset, index)

    def stop(*_):
        raise RunError("ready")

    Dataset.__getitem__ = reading
    GRPO.step = stop
    with pytest.raises(RunError, match="ready"):
        runs.train(flags)
    return len(rows)


def test_a_resume_reads_each_unfinished_groups_row_once(flags, tmp_path):
    large = flags(tmp_path, "--rollout.prompts-per-step", 64, "--rollout.max-new-tokens", 2)
    with pytest.raises(RunError, match="no space"):
        on_ranks(1, train_until_the_samples_of, large, 2)
    (count,) = on_ranks(1, count_rows_read_to_resume, large)
    assert 32 <= count < 64  # a step's rows for each of the 32 groups would be 2,048


def train_until_the_samples_of(flags, failing):
    from spmd_rl.grpo import GRPO

    log = GRPO.log_samples

    def logging(algorithm, step, *args):
        if step == failing:
            raise RunError("no space")
        log(algorithm, step, *args)

    GRPO.log_samples = logging
    runs.train(flags)


@pytest.mark.parametrize(
    ("program", "more", "message"),
    [
        ("grpo", "--rollout.prompts-per-step 1", "above 1"),
        ("grpo", "--loss.importance-cap None", "correct for --rollout.max-lag"),
        ("distill", "--teacher.name x --loss.top-k 0", "--rollout.max-lag would bias"),
    ],
)
def test_what_cannot_go_with_lag_is_refused(flags, tmp_path, program, more, message):
    with pytest.raises(UsageError, match=message):
        runs.train(flags(tmp_path, *more.split()), program)


def make_engines_equally_fast():
    """Each poll and each rest takes one tick of a clock that the ranks share, for one rollout.

    On a busy host one engine could else be the faster, and would rightly take on most of the work.
    """
    from spmd_rl.generator.engine import Engine
    from spmd_rl.rollout.work_stealing import SingleTurns

    poll = Engine.poll
    lead = SingleTurns._lead  # noqa: SLF001

    def advance(ticks, rank):
        return dist.distributed_c10d._get_default_store().add(f"ticks/{rank}", ticks)  # noqa: SLF001

    def tick():
        now = advance(1, dist.get_rank())
        while any(advance(0, rank) < now for rank in range(dist.get_world_size())):
            time.sleep(0.001)

    def poll_on_a_tick(engine):
        tick()
        return poll(engine)

    def lead_on_the_clock(turns, engine):
        rest_for_a_tick = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: tick())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Engine, "poll", poll_on_a_tick)
            patch.setattr("spmd_rl.rollout.work_stealing.time", rest_for_a_tick)
            lead(turns, engine)
        advance(10**9, dist.get_rank())  # so that no engine waits for one that has left

    SingleTurns._lead = lead_on_the_clock  # noqa: SLF001


def train_unevenly(flags):
    """Only the first prompt's samples are long. Returns the times at which this engine ran, and whether any queued."""
    from spmd_rl.generator.lean_decode import LeanScheduler
    from spmd_rl.rollout.collect import Rollouts

    start_samples = Rollouts.start_samples
    schedule = LeanScheduler.schedule
    steps = []

    def uneven(*args):
        groups = start_samples(*args)
        for index, samples in groups.items():
            for sample in samples:
                sample.max_new_tokens = 200 if index == 0 else 3
        return groups

    @functools.wraps(schedule)
    def recording(scheduler, *args, **kwargs):
        chosen = schedule(scheduler, *args, **kwargs)
        steps.append((time.time(), chosen.total_num_scheduled_tokens, len(scheduler.waiting)))
        return chosen

    Rollouts.start_samples = uneven
    LeanScheduler.schedule = recording
    make_engines_equally_fast()
    runs.train(flags)
    return np.array(steps)


@pytest.mark.parametrize("layout", mostly_slow(["", "--parallel.ep 2"]))
def test_an_engine_does_not_idle_while_another_has_a_queue_and_the_samples_are_one_engines(flags, tmp_path, layout):
    given = {"steps": 1, "rollout.max-lag": 0, "rollout.prompts-per-step": 2, "rollout.samples-per-prompt": 8}
    given |= {"rollout.max-new-tokens": 200, "memory.kv-cache-gib": 2**-11}  # 512 tokens, for two long samples
    more = *runs.spelled(given), "--rollout.ignore-eos"
    (alone,) = on_ranks(1, train_unevenly, flags(tmp_path / "one", *more, name="moe"))
    engines = on_ranks(2, train_unevenly, flags(tmp_path / "two", *more, *layout.split(), name="moe"))
    ours, theirs = (list(results(tmp_path / name))[1] for name in ("two", "one"))
    assert ours == theirs

    busy = [steps[steps[:, 1] > 0] for steps in engines]
    assert max(map(len, busy)) < 0.7 * (alone[:, 1] > 0).sum()  # the first would have had nearly all
    for own, other in (busy, busy[::-1]):
        with_a_queue = own[own[:, 2] > 0, 0]
        assert (with_a_queue > other[-1, 0]).sum() <= 16  # it looks for a ticket every eight steps
