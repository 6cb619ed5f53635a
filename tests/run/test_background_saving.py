"""Checkpoints are written while the run goes on, and hold the step that they are named after."""

import itertools
import os
import resource
import shutil
import signal
import sys
import threading
import time

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import spmd_rl
from spmd_rl.errors import RunError
from spmd_rl.plan import memory

from support import runs, tiny
from support.ranks import on_ranks, printed
from support.runs import assert_same_run
from support.training import stored

STEPS = 4


def checkpoints(scratch):
    return sorted(path.name for path in (scratch / "run" / "checkpoints").iterdir())


def state(scratch, step):
    return stored(scratch / "run" / "checkpoints" / f"step-{step:06d}")


@pytest.fixture(scope="module")
def flags(checkpoint, tmp_path_factory):
    rows = [{"text": f"{number} and {number} make {2 * number}"} for number in range(16)]
    given = {"model.name": checkpoint("qwen3"), "steps": STEPS, "optim.lr": 1e-2, "train.batch-size": 4}
    given["data.train"] = tiny.write_rows(tmp_path_factory.mktemp("rows") / "train.jsonl", rows)
    given |= {"checkpoint.every": 1, "checkpoint.keep": STEPS}
    return lambda scratch, *more: [*runs.spelled(given | {"output-dir": scratch / "run"}), *more]


def train_saving_in_turn(flags):
    """Every checkpoint is complete before the next step begins."""
    from spmd_rl.run.background_saving import BackgroundSaver

    BackgroundSaver.check = BackgroundSaver.finish
    runs.train(flags, "sft")


@pytest.fixture(scope="module")
def in_turn(flags, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("in-turn")
    on_ranks(2, train_saving_in_turn, flags(scratch))
    return scratch


def train_with_a_slow_disk(flags, has_room):
    """Each file of tensors waits until the next update is made, or for a second. Returns which of the two it was."""
    if not has_room:
        memory._HOST_SHARE_FOR_A_COPY = 0  # noqa: SLF001
    updates = []
    was_overtaken = {}

    def hold_file(event, args):
        if event == "open" and str(args[0]).endswith(".distcp") and args[1] == "w":
            step = int(str(args[0]).partition("step-")[2][:6])
            deadline = time.monotonic() + (60 if has_room and step < STEPS else 1)
            while len(updates) <= step and time.monotonic() < deadline:
                time.sleep(0.01)
            was_overtaken[step] = len(updates) > step

    sys.addaudithook(hold_file)
    register_optimizer_step_post_hook(lambda *_: updates.append(None))
    runs.train(flags, "sft")
    return was_overtaken


@pytest.mark.parametrize("has_room", [True, False])
def test_each_checkpoint_has_its_own_step_and_only_without_room_does_an_update_wait(flags, in_turn, tmp_path, has_room):
    for was_overtaken in on_ranks(2, train_with_a_slow_disk, flags(tmp_path), has_room):
        assert was_overtaken == {1: has_room, 2: has_room, 3: has_room, 4: False}
    assert ("from a copy of" if has_room else "the next update waits for the disk") in printed()
    assert_same_run(tmp_path / "run", in_turn / "run")
    for step in range(1, STEPS + 1):
        torch.testing.assert_close(state(tmp_path, step), state(in_turn, step), atol=0, rtol=0)
    lines = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert [line["step"] for line in lines if "time/save" in line] == [2, 3, 4]
    assert [line["step"] for line in lines if "time/start" in line] == [1]


def train_until_a_change(flags, count):
    """The process kills itself before the `count`th change that a thread other than the run's makes on the disk."""
    changes = itertools.count(1)

    def watch(event, args):
        is_change = event in ("os.rename", "shutil.rmtree") or (event == "open" and args[1] == "w")
        if is_change and threading.current_thread() is not threading.main_thread() and next(changes) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    runs.train(flags, "sft")


def test_a_kill_at_each_moment_of_a_save_ends_with_an_uninterrupted_runs_weights(flags, tmp_path):
    """Each start is killed one change later than the one before, until one gets to the end."""
    on_ranks(1, train_saving_in_turn, flags(tmp_path / "uninterrupted"))
    newest = []
    for count in itertools.count(1):
        try:
            on_ranks(1, train_until_a_change, flags(tmp_path, "--checkpoint.keep", 1), count)
            break
        except AssertionError as error:
            assert "died with status -9" in str(error)
        newest.append(max((name for name in checkpoints(tmp_path) if "." not in name), default=""))
    assert len(set(newest)) >= 3
    assert newest == sorted(newest)
    assert_same_run(tmp_path / "run", tmp_path / "uninterrupted" / "run")
    assert checkpoints(tmp_path) == ["step-000004"]


def train_as_the_disk_fills(flags, step):
    """From that step's tensors on, the second rank can write only small files."""

    def fill(event, args):
        is_tensors = event == "open" and f"{step:06d}.partial" in str(args[0]) and str(args[0]).endswith(".distcp")
        if is_tensors and os.environ["RANK"] == "1":
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    sys.addaudithook(fill)
    runs.train(flags, "sft")


@pytest.mark.parametrize("step", [2, STEPS])
def test_a_full_disk_stops_the_run_and_leaves_the_checkpoint_before(flags, in_turn, tmp_path, step):
    given = flags(tmp_path, "--checkpoint.keep", 1)
    message = rf"not write the checkpoint of step {step} .* rank 1, .*File too large.* step {step - 1} is complete"
    with pytest.raises(RunError, match=message):
        on_ranks(2, train_as_the_disk_fills, given, step)
    assert checkpoints(tmp_path) == [f"step-{step - 1:06d}"]
    assert (tmp_path / "run" / "hf" / "model.safetensors").exists() == (step == STEPS)

    on_ranks(2, runs.train, given, "sft")
    assert_same_run(tmp_path / "run", in_turn / "run")
    assert checkpoints(tmp_path) == ["step-000004"]
    assert [path.name for path in (tmp_path / "run").glob("hf*")] == ["hf"]


def train_until_the_program_exits(flags):
    """A hook calls `sys.exit` in step 3, while the tensors of step 2 are still on their way to the disk."""
    has_exited = threading.Event()

    def hold_file(event, args):
        if event == "open" and "000002.partial" in str(args[0]) and str(args[0]).endswith(".distcp"):
            has_exited.wait(60)
            time.sleep(0.3)

    class Exiting(spmd_rl.SFT):
        def on_step(self, number, metrics):
            if number == 3:
                has_exited.set()
                sys.exit()

    sys.addaudithook(hold_file)
    with pytest.raises(SystemExit):
        Exiting.train(Exiting.options(flags))


def test_a_program_that_exits_within_a_step_still_completes_the_checkpoint_before(flags, in_turn, tmp_path):
    on_ranks(2, train_until_the_program_exits, flags(tmp_path))
    assert checkpoints(tmp_path) == ["step-000001", "step-000002"]
    torch.testing.assert_close(state(tmp_path, 2), state(in_turn, 2), atol=0, rtol=0)


def train_as_someone_cleans_up(flags, partial):
    from spmd_rl.trainer.megatron.state_writer import StateWriter

    write = StateWriter.write

    def remove_and_write(writer, group):
        shutil.rmtree(partial, ignore_errors=True)
        write(writer, group)

    StateWriter.write = remove_and_write
    runs.train(flags, "sft")


def test_a_checkpoint_whose_folder_is_removed_meanwhile_replaces_none(flags, tmp_path):
    partial = tmp_path / "run" / "checkpoints" / "step-000002.partial"
    with pytest.raises(RunError, match="was removed while it was being written"):
        on_ranks(1, train_as_someone_cleans_up, flags(tmp_path, "--checkpoint.keep", 1), partial)
    assert checkpoints(tmp_path) == ["step-000001"]


def train_with_small_files(flags, failing=None):
    from spmd_rl.trainer.megatron import state_writer

    def refuse(event, args):
        if failing is not None and event == "open" and str(args[0]).endswith(failing) and args[1] == "w":
            raise OSError(28, "No space left on device")

    state_writer.FILE_BYTES = 2**16
    sys.addaudithook(refuse)
    runs.train(flags, "sft")


def test_a_state_in_many_files_resumes_and_none_of_them_may_fail(flags, in_turn, tmp_path):
    on_ranks(2, train_with_small_files, flags(tmp_path, "--steps", 2))
    assert len(list((tmp_path / "run" / "checkpoints" / "step-000002" / "state").glob("*.distcp"))) > 8
    with pytest.raises(RunError, match="could not write the checkpoint of step 3"):
        on_ranks(2, train_with_small_files, flags(tmp_path), "__1_2_0.distcp")
    assert checkpoints(tmp_path) == ["step-000001", "step-000002"]

    on_ranks(2, train_with_small_files, flags(tmp_path))
    torch.testing.assert_close(state(tmp_path, STEPS), state(in_turn, STEPS), atol=0, rtol=0)
