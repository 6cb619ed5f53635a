"""Folders whose weights have not all arrived."""

import json
import shutil

import pytest

from spmd_rl.config import ModelConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.families import find_model

from support import runs
from support.ranks import on_ranks, printed


def test_a_dry_run_needs_none_of_the_weights_while_some_have_not_arrived(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "first.safetensors")
    index = {"weight_map": {"a": "first.safetensors", "b": "second.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    on_ranks(1, runs.train, runs.flags(folder, tmp_path, "--dry-run"))
    assert "verdict" in printed()


def test_a_clone_without_its_large_files_has_a_dry_run_and_no_real_one(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "clone")
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    on_ranks(1, runs.train, runs.flags(folder, tmp_path, "--dry-run"))
    assert "verdict" in printed()
    with pytest.raises(UsageError, match=r"model\.safetensors is a Git LFS pointer"):
        on_ranks(1, runs.train, runs.flags(folder, tmp_path))


@pytest.mark.parametrize("index", ["{", "{}"])
def test_a_damaged_index_is_named_unless_the_weights_are_random(checkpoint, tmp_path, index):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "model.safetensors.index.json").write_text(index)
    assert not find_model(ModelConfig(str(folder), random_init=True)).has_weights_on_disk
    with pytest.raises(UsageError, match=r"index\.json is damaged"):
        find_model(ModelConfig(str(folder))).weights()
