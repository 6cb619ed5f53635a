"""Whole runs on pictures: what reward functions get, a resume under lag, the logs, and the quick start."""

import signal

import pytest

from spmd_rl import GRPO, Stopped, UsageError

from support import picture_code, runs, tiny
from support.picture_code import tile
from support.ranks import on_ranks
from support.seeing import write_seeing_model

CODE = picture_code.__file__
SHADES = [[1], [2], [3, 4], [], [5], [6]]


def flags_for(model, folder, *more):
    """The rows with one picture have equal text."""
    rows = []
    for shades in SHADES:
        for shade in shades:
            tile(shade).save(folder / f"{shade}.png")
        rows.append({"question": "so?", "images": [f"{shade}.png" for shade in shades], "shade": shades})
    options = {
        "data.train": tiny.write_rows(folder / "pictures.jsonl", rows),
        "reward.fn": [f"{CODE}:by_shade", f"{CODE}:by_shade_as_in_verl"],
    }
    return runs.flags(model, folder, *runs.spelled(options), *more)


def stop_and_resume(flags):
    with pytest.raises(Stopped):
        runs.train_until(flags, "update", signal.SIGTERM)
    runs.train(flags)


@pytest.mark.slow
def test_a_lagged_run_resumes_bit_for_bit_but_not_with_another_picture(tmp_path):
    model = write_seeing_model("smolvlm", tmp_path / "model")
    folders = [tmp_path / name for name in ("straight", "resumed")]
    for folder, program in zip(folders, (runs.train, stop_and_resume), strict=True):
        folder.mkdir()
        flags = flags_for(model, folder, "--rollout.max-lag", 2, "--rollout.stop", *"abcdefgh")
        on_ranks(1, program, flags)
    runs.assert_same_run(folders[0] / "run", folders[1] / "run")

    samples = tiny.read_lines(folders[1] / "run" / "samples.jsonl")
    assert {sample["rewards"]["by_shade_as_in_verl"] for sample in samples} == {1}
    assert all(len(sample.get("pictures", ())) == len(SHADES[sample["row"]]) for sample in samples)
    assert len({sample["prompt"] for sample in samples}) == len(SHADES)
    thumbnails = {file.stem for file in (folders[1] / "run" / "thumbnails").iterdir()}
    assert thumbnails == {key for sample in samples for key in sample.get("pictures", ())}

    tile(9).save(folders[1] / "1.png")
    with pytest.raises(UsageError, match=r"--data\.train"):
        on_ranks(1, runs.train, [*flags, "--steps", 4])


@pytest.mark.slow
def test_the_quick_start_has_one_tile_for_each_picture(capsys):
    GRPO.train(GRPO.options(["--recipe", "pictures-quickstart", "--dry-run"]))
    shown = capsys.readouterr().out
    assert "up to 64 in a row" in shown
    assert "User:<fake_token_around_image><global-img><64 picture tokens><fake_token_around_image>How many" in shown
