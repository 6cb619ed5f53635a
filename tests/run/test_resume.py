"""Runs that are killed, signalled, short of time or disk, or stuck, and the same command after that."""

import math
import os
import resource
import shutil
import signal
import time

import pytest
import yaml

from spmd_rl.errors import RunError, Stopped, UsageError
from spmd_rl.storage.checkpoints import Checkpoints
from spmd_rl.storage.run_folder import RunFolder

from support import ranks, runs, tiny
from support.ranks import on_ranks
from support.runs import assert_same_run, train_until


def steps_saved(scratch):
    return [each.step for each in Checkpoints(scratch / "run" / "checkpoints").whole()]


def log(scratch, rank=0):
    return (scratch / "run" / "logs" / f"rank{rank}.log").read_text()


@pytest.fixture(scope="module")
def flags(checkpoint):
    """Six steps of two updates, with a warm-up, a decay, a reference and validation."""

    def into(scratch, *more):
        own = "--steps", 6, "--updates-per-step", 2, "--optim.warmup-updates", 2, "--optim.decay", "cosine"
        own += "--optim.lr", 3e-3, "--loss.kl-coef", 0.01, "--data.val", scratch / "train.jsonl", "--val.every", 3
        return runs.flags(checkpoint("qwen3"), scratch, *own, "--checkpoint.every", 2, "--checkpoint.keep", 1, *more)

    return into


@pytest.fixture(scope="module")
def uninterrupted(flags, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("uninterrupted")
    on_ranks(2, runs.train, flags(scratch))
    return scratch


def test_a_run_killed_again_and_again_ends_bit_for_bit_as_an_uninterrupted_one(flags, uninterrupted, tmp_path):
    kills = [  # before which of what moments, and the checkpoints that must then be whole
        ("update", 4, []),  # between the two updates of step 2
        ("open */metrics.jsonl a", 5, [2]),  # after the samples of step 4
        ("open */step-000004.partial/state/*.distcp w", 1, [2]),  # the other rank writes its half
        ("open */step-000004.partial/checkpoint.json* w", 1, [2]),
        ("os.rename */step-000002 *", 1, [2, 4]),
        ("os.rename */hf.partial *", 1, [2, 4]),
        ("open */step-000006.partial/state/*.distcp w", 1, [2, 4]),  # hf/ is complete by then
        ("shutil.rmtree */step-000002.partial *", 1, [6]),
    ]
    for moment, count, whole in kills:
        with pytest.raises(AssertionError, match="died with status -9"):
            on_ranks(2, train_until, flags(tmp_path), moment, signal.SIGKILL, count)
        assert steps_saved(tmp_path) == whole
        with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
            file.write('{"step": 1, "lo')  # as a kill within a write leaves it
    on_ranks(2, runs.train, flags(tmp_path))
    assert_same_run(tmp_path / "run", uninterrupted / "run")
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-000006"]


def test_a_signal_to_one_rank_saves_at_the_end_of_the_step_and_the_rates_go_on(flags, uninterrupted, tmp_path):
    for number, update, step in [(signal.SIGUSR1, 1, 1), (signal.SIGTERM, 3, 3), (signal.SIGHUP, 1, 4)]:
        with pytest.raises(Stopped, match=f"on {number.name} after step {step}"):
            on_ranks(2, train_until, flags(tmp_path), "update", number, update, rank=1)
        assert steps_saved(tmp_path) == [step]
        assert f"on {number.name} after step {step}; the same command goes on from step {step + 1}" in log(tmp_path)
        assert not (tmp_path / "run" / "hf").exists()
    on_ranks(2, runs.train, flags(tmp_path))
    assert_same_run(tmp_path / "run", uninterrupted / "run")
    rates = [line["lr"] for line in tiny.read_lines(tmp_path / "run" / "metrics.jsonl")[1:]]
    assert rates == pytest.approx([3e-3 * (1 + math.cos(math.pi * (u - 2) / 10)) / 2 for u in range(2, 13, 2)])


def test_a_run_short_of_time_takes_one_step_and_saves(flags, tmp_path):
    with pytest.raises(Stopped) as stopped:
        on_ranks(1, runs.train, flags(tmp_path, "--checkpoint.time-limit", 0.001))
    assert (stopped.value.folder, stopped.value.step) == (tmp_path / "run", 1)
    assert not (tmp_path / "run" / "failure.json").exists()
    assert steps_saved(tmp_path) == [1]
    assert "on --checkpoint.time-limit after step 1" in log(tmp_path)


def test_a_finished_run_stays_as_it_is_or_goes_on_with_more_steps_in_another_layout(flags, uninterrupted, tmp_path):
    shutil.copytree(uninterrupted / "run", tmp_path / "run")
    on_ranks(1, train_until, flags(tmp_path), "open */logs/* a", signal.SIGKILL)  # which precedes any loading
    assert_same_run(tmp_path / "run", uninterrupted / "run")

    on_ranks(2, runs.train, flags(tmp_path, "--steps", 7, "--parallel.pp", 2, "--optim.min-lr", 1e-3))
    lines, old = (tiny.read_lines(each / "run" / "metrics.jsonl") for each in (tmp_path, uninterrupted))
    assert "changed   --parallel.pp from 1 to 2\n" in ranks.printed()
    assert lines[:-1] == old
    assert (lines[-1]["step"], lines[-1]["lr"]) == (7, pytest.approx(1e-3))  # the decay's end has not moved
    assert lines[-1]["mismatch/mult_prob_error"] < 1.001 < 1 + lines[-1]["kl"]
    assert yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["optim"]["decay_updates"] == 12
    assert RunFolder(str(tmp_path / "run")).is_finished(7)
    new, old = ((each / "run" / "hf" / "model.safetensors").read_bytes() for each in (tmp_path, uninterrupted))
    assert new != old


def test_what_cannot_be_resumed_is_refused_and_nothing_is_lost(checkpoint, flags, uninterrupted, tmp_path):
    shutil.copytree(uninterrupted / "run", tmp_path / "run")
    other_weights = shutil.copytree(checkpoint("qwen3"), tmp_path / "other")
    shutil.copy(uninterrupted / "run" / "hf" / "model.safetensors", other_weights)
    refusals = {
        ("--model.name", other_weights): "another --model.name",
        ("--data.train", tiny.write_rows(tmp_path / "other.jsonl", [{"prompt": "new"}])): "another --data.train",
        ("--steps", 5): "--steps 5, but .* has a checkpoint of step 6",
    }
    for more, message in refusals.items():
        with pytest.raises(UsageError, match=message):
            on_ranks(2, runs.train, flags(tmp_path, *more))
    with RunFolder(str(tmp_path / "run")).lock(), pytest.raises(UsageError, match=f"in use by process {os.getpid()}"):
        on_ranks(2, runs.train, flags(tmp_path, "--steps", 8))
    assert steps_saved(tmp_path) == [6]
    shutil.rmtree(tmp_path / "run" / "checkpoints")
    with pytest.raises(UsageError, match="without the checkpoint to carry it on from"):
        on_ranks(1, runs.train, flags(tmp_path, "--steps", 8))
    assert_same_run(tmp_path / "run", uninterrupted / "run")


def train_with_a_stuck_rank(flags):
    from spmd_rl.trainer.megatron import Trainer

    def stuck_in_this_function(*_):
        time.sleep(600)

    if os.environ["RANK"] == "1":
        Trainer.optim_step = stuck_in_this_function
    runs.train(flags)


def test_a_stalled_collective_times_out_and_every_rank_leaves_its_stack(flags, tmp_path):
    with pytest.raises(RunError, match=r"waited 10 s for the other ranks \(--parallel.timeout\)"):
        on_ranks(2, train_with_a_stuck_rank, flags(tmp_path, "--parallel.timeout", 10))
    assert "in reduce_gradients" in log(tmp_path, 0)
    assert "in stuck_in_this_function" in log(tmp_path, 1)


def test_a_best_metric_that_the_run_lacks_is_refused_before_the_first_step(flags, tmp_path):
    with pytest.raises(RunError, match="val/rewad is not a metric of this run; the nearest is val/reward"):
        on_ranks(1, runs.train, flags(tmp_path, "--checkpoint.best", "val/rewad"))


@pytest.mark.parametrize(("failing", "saved"), [("len(completion_ids) == 4 and step == 2", 2), ("step == 3", 3)])
def test_a_reward_that_raises_on_one_rank_leaves_the_last_finished_step(flags, uninterrupted, tmp_path, failing, saved):
    """In the sampling of step 3, or in the validation after it."""
    given = flags(tmp_path, "--checkpoint.every", 50)
    with (tmp_path / "reward.py").open("a") as file:
        file.write(
            "import os\n"
            "plain = vowels\n"
            "def vowels(completion_ids, trainer_state, **_):\n"
            "    step = trainer_state.global_step\n"
            f"    assert not (os.environ['RANK'] == '1' and {failing}), 'its own words'\n"
            "    return plain(completion_ids)\n"
        )
    with pytest.raises(RunError, match="its own words"):
        on_ranks(2, runs.train, given)
    assert steps_saved(tmp_path) == [saved]

    on_ranks(2, runs.train, flags(tmp_path))  # which writes the sound reward again
    assert f"changed   {tmp_path / 'reward.py'}, since this run last started" in ranks.printed()
    assert_same_run(tmp_path / "run", uninterrupted / "run")
    held_out = (tiny.read_lines(each / "run" / "val_samples.jsonl") for each in (tmp_path, uninterrupted))
    assert next(held_out) == next(held_out)


def train_with_little_room(flags):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, 2**23))
    runs.train(flags)


def test_a_full_samples_file_is_named_and_the_step_before_is_saved(checkpoint, tmp_path):
    given = runs.flags(checkpoint("llama-narrow"), tmp_path)
    with (tmp_path / "reward.py").open("a") as file:
        file.write(
            "def vowels(completions, log_extra, **_):\n"
            "    log_extra('x', ['x' * 600_000] * 4)\n"
            "    return [0, 1, 0, 1]\n"
        )
    with pytest.raises(RunError, match=r"could not write to .*samples.jsonl \(File too large\); --log.samples"):
        on_ranks(2, train_with_little_room, given)
    assert steps_saved(tmp_path) == [1]
