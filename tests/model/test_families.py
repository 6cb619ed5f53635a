"""A family is one file."""

import pytest

from spmd_rl.config import ModelConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.families import find_model

from support import ROOT, oracle, runs, tiny
from support.ranks import on_ranks


def assert_trained_on_shared_weights(folder, run):
    lines = tiny.read_lines(run / "metrics.jsonl")
    assert [line["weights/shared_fraction"] for line in lines] == [1, 1, 1]
    assert max(line["mismatch/mult_prob_error"] for line in lines) < 1.001
    before, after = (oracle.load(each).state_dict() for each in (folder, run / "hf"))
    assert not any(before[name].equal(after[name]) for name in before)


def test_a_family_from_a_file_of_ones_own_trains_on_shared_weights(checkpoint, tmp_path):
    with pytest.raises(UsageError, match="its model type is 'seed_oss'"):
        find_model(ModelConfig(str(folder := checkpoint("seed-oss"))))
    on_ranks(1, runs.python, tmp_path, str(ROOT / "examples/seed_oss.py"), *runs.flags(folder, tmp_path))
    assert_trained_on_shared_weights(folder, tmp_path / "run")


def test_mistral_trains_on_shared_weights(checkpoint, tmp_path):
    on_ranks(1, runs.train, runs.flags(checkpoint("mistral"), tmp_path))
    assert_trained_on_shared_weights(checkpoint("mistral"), tmp_path / "run")
