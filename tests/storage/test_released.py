"""The run folders that each release left, in released/COMMIT/. Its runs.json has their commands."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from support import ROOT, runs, tiny
from support.ranks import on_ranks, printed

RELEASED = ROOT / "tests" / "released"
RUNS = {
    f"{listing.parent.name}/{name}": run
    for listing in sorted(RELEASED.glob("*/runs.json"))
    for name, run in json.loads(listing.read_text()).items()
}


@pytest.mark.parametrize("case", RUNS)
def test_a_stored_run_exports_as_it_did_and_goes_on_with_its_own_command(tmp_path, case):
    (release, name), command = case.split("/"), RUNS[case]["command"].split()
    folder = shutil.copytree(RELEASED / release, tmp_path / release)
    export = ["-m", "spmd_rl.export", "--checkpoint", f"{name}/checkpoints/step-000002", "--output-dir", "exported"]
    on_ranks(1, runs.python, folder, *export, "--weights", "original")
    weights = (load_file(each / "model.safetensors") for each in (folder / "exported", folder / name / "hf"))
    torch.testing.assert_close(*weights, atol=0, rtol=0)

    before = tiny.read_lines(folder / name / "metrics.jsonl")
    on_ranks(1, runs.python, folder, *command, "--steps", "4")
    after = tiny.read_lines(folder / name / "metrics.jsonl")
    assert [line["step"] for line in after] == [1, 2, 3, 4]
    assert after[:2] == before
    assert all(line.keys() >= before[-1].keys() for line in after[2:])
    if losses := RUNS[case].get("uninterrupted_losses"):
        assert [line["loss"] for line in after] == pytest.approx(losses, abs=1e-4)
    assert all(line.get("mismatch/mult_prob_error", 1) < 1.001 for line in after)


def test_a_stored_run_of_all_weights_cannot_go_on_with_an_adapter(tmp_path):
    folder, command = shutil.copytree(RELEASED / "4aa353e", tmp_path / "stored"), RUNS["4aa353e/sft"]["command"].split()
    before = (folder / "sft" / "run.json").read_bytes()
    with pytest.raises(AssertionError):  # the program's exit status
        on_ranks(1, runs.python, folder, *command, "--steps", "4", "--lora.rank", "2")
    assert "already holds a run with another --lora.rank" in printed()
    assert (folder / "sft" / "run.json").read_bytes() == before
