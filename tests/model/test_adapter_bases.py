"""An adapter knows its base, wherever that lies."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import PeftConfig
from safetensors.torch import load_file, save_file

from spmd_rl import export_model
from spmd_rl.config import ExportConfig, LoraConfig, ModelConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.families import find_model
from spmd_rl.storage.kept import BASE, KeptCheckpoints

from support import ROOT, adapters, oracle, runs, tiny


def write_our_adapter(base, scratch, name=None):
    """An adapter's folder as we write it, and the weights that it merges into. `name` is the base's on the Hub."""
    pefts = adapters.write_adapter(base, scratch / "pefts", base_model_name_or_path=name or str(base))
    export_model(ExportConfig(str(pefts), str(scratch / "adapter"), weights="adapter"))
    merged = adapters.write_merged(base, pefts, scratch / "by-hand")
    return scratch / "adapter", load_file(merged / "model.safetensors")


def train_further(base):
    """By as little as one update of one projection at a low rate."""
    weights = load_file(base / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"] += 1e-6
    save_file(weights, base / "model.safetensors", {"format": "pt"})


def export_to(source, folder, **options):
    export_model(ExportConfig(str(source), str(folder), **options))
    return load_file(folder / "model.safetensors")


@pytest.fixture
def base(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama"), tmp_path / "base")


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a folder into the Hub's cache as the newest commit of a repository, for a client that is offline."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def put(folder, name, commit):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)

    return put


def test_a_base_that_was_trained_further_is_refused_and_a_copy_of_the_old_one_is_not(base, tmp_path):
    adapter, wanted = write_our_adapter(base, tmp_path)
    oracle.load(base).save_pretrained(tmp_path / "copy", max_shard_size="100KB")
    train_further(base)
    with pytest.raises(UsageError, match="now has other weights"):
        export_to(adapter, tmp_path / "out")
    for flags in (["--model.name", adapter], ["--lora.adapter", adapter]):
        with pytest.raises(UsageError, match="now has other weights"):
            runs.train(runs.flags(base, tmp_path, "--dry-run", *flags))
    torch.testing.assert_close(export_to(adapter, tmp_path / "out", base=str(tmp_path / "copy")), wanted)

    (adapter / "adapter.json").unlink()  # the refusal's cure for those who mean it
    assert find_model(ModelConfig(str(base)), lora=LoraConfig(adapter=str(adapter))).adapter.rank == adapters.RANK


def test_a_base_on_the_hub_is_taken_at_the_commit_that_was_trained_on(base, publish, tmp_path):
    publish(base, "me/base", "1" * 40)
    adapter, wanted = write_our_adapter(base, tmp_path, "me/base")
    assert PeftConfig.from_pretrained(adapter).revision == "1" * 40

    (base / "README.md").write_text("The same weights.")
    publish(base, "me/base", "2" * 40)
    torch.testing.assert_close(export_to(adapter, tmp_path / "same", base="me/base"), wanted)

    train_further(base)
    publish(base, "me/base", "3" * 40)
    with pytest.raises(UsageError, match=f"me/base at the revision {'1' * 40}, and me/base now has other weights"):
        export_to(adapter, tmp_path / "out", base="me/base")
    torch.testing.assert_close(export_to(adapter, tmp_path / "out"), wanted, atol=1e-7, rtol=0)


def test_only_pefts_file_has_the_path_of_a_local_base(base, tmp_path):
    tiny.edit_config(base, _name_or_path=str(base))
    adapter, _ = write_our_adapter(base, tmp_path)
    export_to(adapter, tmp_path / "hf")
    files = [*adapter.iterdir(), *(tmp_path / "hf").iterdir()]
    assert [file.name for file in files if str(tmp_path).encode() in file.read_bytes()] == ["adapter_config.json"]


def test_a_pushed_repository_is_the_merged_model_and_its_adapter_goes_only_on_the_base(base, publish, tmp_path):
    adapter, wanted = write_our_adapter(base, tmp_path)
    export_to(adapter, tmp_path / "pushed")
    settings = shutil.copytree(adapter, tmp_path / "pushed" / "adapter") / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"base_model_name_or_path": None}))
    publish(tmp_path / "pushed", "me/pushed", "1" * 40)

    whole = find_model(ModelConfig("me/pushed"))
    assert whole.adapter is None
    torch.testing.assert_close(dict(whole.weights()), wanted)
    on_base = find_model(ModelConfig(str(base)), lora=LoraConfig(adapter="me/pushed"))
    torch.testing.assert_close(dict(on_base.with_adapter_merged().weights()), wanted)
    with pytest.raises(UsageError, match="now has other weights"):
        find_model(ModelConfig("me/pushed"), lora=LoraConfig(adapter="me/pushed"))


def test_a_revision_that_the_base_lacks_is_ignored_once_the_user_names_the_base(base, publish, tmp_path):
    publish(base, "me/base", "1" * 40)
    adapter = adapters.write_adapter(base, tmp_path / "adapter", base_model_name_or_path="me/base", revision="unsloth")
    wanted = adapters.with_peft(base, adapter).merge_and_unload().state_dict()
    with pytest.raises(UsageError, match="name the base with --base"):
        export_to(adapter, tmp_path / "out")
    torch.testing.assert_close(export_to(adapter, tmp_path / "from-hub", base="me/base"), dict(wanted))
    torch.testing.assert_close(export_to(adapter, tmp_path / "from-folder", base=str(base)), dict(wanted))
    runs.train(runs.flags(base, tmp_path, "--dry-run", "--lora.adapter", adapter))


def test_a_folder_with_a_model_and_an_adapter_is_refused_until_the_user_says_which(base, tmp_path):
    both = adapters.write_adapter(base, tmp_path / "both")
    wanted = load_file(adapters.write_merged(base, both, tmp_path / "by-hand") / "model.safetensors")
    shutil.copy(base / "config.json", both)  # without weights it is still just an adapter
    torch.testing.assert_close(export_to(both, tmp_path / "with-config"), wanted)

    shutil.copytree(base, both, dirs_exist_ok=True)
    with pytest.raises(UsageError, match="both a whole model and an adapter"):
        runs.train(runs.flags(both, tmp_path, "--dry-run"))
    with pytest.raises(UsageError, match="both a whole model and an adapter"):
        export_to(both, tmp_path / "out")
    torch.testing.assert_close(export_to(both, tmp_path / "out", base=str(both)), wanted)


@pytest.mark.parametrize("source", ["sft-lora", "sft-lora/adapter"])
def test_a_stored_adapter_of_version_1_opens_and_knows_its_base(tmp_path, monkeypatch, source):
    for name in ("model", "sft-lora"):
        shutil.copytree(ROOT / "tests" / "released" / "d14342f" / name, tmp_path / name, copy_function=shutil.copyfile)
    monkeypatch.chdir(tmp_path)
    wanted = load_file("sft-lora/hf/model.safetensors")
    torch.testing.assert_close(export_to(source, tmp_path / "out"), wanted, atol=0, rtol=0)
    train_further(tmp_path / "model")
    with pytest.raises(UsageError, match="now has other weights"):
        export_to(source, tmp_path / "refused")


def test_a_checkpoint_on_another_file_system_is_kept_as_a_copy(tmp_path):
    run = ROOT / "tests" / "released" / "4aa353e" / "sft"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        source = shutil.copytree(run / "checkpoints" / "step-000002", Path(elsewhere) / "step-000002")
        KeptCheckpoints(tmp_path / "run").keep(source, BASE, elsewhere)
    kept = KeptCheckpoints(tmp_path / "run").substitute(elsewhere)
    wanted = load_file(run / "hf" / "model.safetensors")
    torch.testing.assert_close(export_to(kept, tmp_path / "out"), wanted, atol=0, rtol=0)


def test_an_exports_errors_name_its_own_flags(base, tmp_path):
    adapter = adapters.write_adapter(base, tmp_path / "adapter", use_dora=True)
    for options in ({}, {"base": str(base)}):
        with pytest.raises(UsageError, match=r"^--checkpoint: .*use_dora"):
            export_to(adapter, tmp_path / "out", **options)
    with pytest.raises(UsageError, match=r"^--base: /nowhere is not a folder"):
        export_to(adapter, tmp_path / "out", base="/nowhere")
