"""Checkpoints in block-scaled FP8."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from spmd_rl.config import ModelConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.families import find_model

from support import oracle, runs, tiny
from support.ranks import on_ranks

BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [32, 24]}


def write_in_fp8(source, folder):
    """Pack each projection, a block at a time. Returns the folder, and the weights that it stands for."""
    shutil.copytree(source, folder)
    tiny.edit_config(folder, quantization_config=BLOCKS)
    stored = load_file(folder / "model.safetensors")
    meant = {name: weight.clone() for name, weight in stored.items()}
    for name in [name for name in stored if name.endswith("_proj.weight") and stored[name].ndim == 2]:
        blocks = [band.split(24, 1) for band in meant[name].split(32)]
        scales = torch.tensor([[block.abs().max() / 448 for block in band] for band in blocks])
        bands = []
        for band, band_scales in zip(blocks, scales, strict=True):
            codes = [(block / scale).to(torch.float8_e4m3fn) for block, scale in zip(band, band_scales, strict=True)]
            for block, code, scale in zip(band, codes, band_scales, strict=True):
                block.copy_((code.float() * scale).bfloat16())
            bands.append(torch.cat(codes, 1))
        stored |= {name: torch.cat(bands), f"{name}_scale_inv": scales}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return folder, meant


@pytest.mark.parametrize(
    "name", ["qwen3", pytest.param("glm", marks=pytest.mark.slow), pytest.param("qwen3.5", marks=pytest.mark.slow)]
)
def test_a_run_starts_from_the_scaled_values_and_exports_a_plain_model(checkpoint, tmp_path, name):
    folder, meant = write_in_fp8(checkpoint(name), tmp_path / "fp8")
    text_config = json.loads((folder / "config.json").read_text()).get("text_config")
    if text_config:
        tiny.edit_config(folder, text_config=text_config | {"quantization_config": BLOCKS})
    on_ranks(1, runs.train, runs.flags(folder, tmp_path, "--steps", 1, "--optim.lr", 0))
    (step,) = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert step["mismatch/mult_prob_error"] < 1.001
    final = tmp_path / "run" / "hf"
    assert "quantization_config" not in (final / "config.json").read_text()
    exported = {name: weight.float() for name, weight in load_file(final / "model.safetensors").items()}
    torch.testing.assert_close(exported, meant, atol=0, rtol=0)
    oracle.load(final)


def test_other_forms_of_fp8_are_refused(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3.5"), tmp_path / "model")
    for change in ({"weight_block_size": None}, {"activation_scheme": "static"}, {"quant_method": "fbgemm_fp8"}):
        tiny.edit_config(folder, quantization_config=BLOCKS | change)
        with pytest.raises(UsageError, match="quantized weights"):
            find_model(ModelConfig(str(folder)))


def test_a_tensor_that_only_passes_through_is_checked_before_any_training(checkpoint, tmp_path):
    folder, _ = write_in_fp8(checkpoint("qwen3.5"), tmp_path / "fp8")
    stored = load_file(folder / "model.safetensors")
    stored["mtp.fc.weight"] = torch.ones(32, 24).to(torch.float8_e4m3fn)
    save_file(stored, tmp_path / "damaged.safetensors")
    (tmp_path / "damaged.safetensors").replace(folder / "model.safetensors")
    with pytest.raises(UsageError, match=r"mtp\.fc\.weight_scale_inv is missing"):
        on_ranks(1, runs.train, runs.flags(folder, tmp_path, "--steps", 1))
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mtp.up.weight": torch.ones(32, 24).bfloat16()}, "has scales, but is no matrix in FP8"),
        ({"mtp.up.weight": torch.ones(24).to(torch.float8_e4m3fn)}, "has scales, but is no matrix in FP8"),
        ({}, "is missing, though its scales are there"),
    ],
    ids=["converted", "vector", "lost"],
)
def test_scales_without_a_matrix_in_fp8_are_refused_even_by_a_dry_run(checkpoint, tmp_path, change, cause):
    folder, _ = write_in_fp8(checkpoint("qwen3.5"), tmp_path / "fp8")
    stored = load_file(folder / "model.safetensors") | {"mtp.up.weight_scale_inv": torch.ones(1, 1)}
    save_file(stored | change, tmp_path / "damaged.safetensors")
    (tmp_path / "damaged.safetensors").replace(folder / "model.safetensors")
    with pytest.raises(UsageError, match=rf"mtp\.up\.weight {cause}"):
        on_ranks(1, runs.train, runs.flags(folder, tmp_path, "--dry-run"))


def test_missing_or_misshapen_scales_are_refused(checkpoint, tmp_path):
    folder, _ = write_in_fp8(checkpoint("qwen3"), tmp_path / "fp8")
    stored = load_file(folder / "model.safetensors")
    first, second = (f"model.layers.{layer}.mlp.up_proj.weight" for layer in (0, 1))
    del stored[f"{first}_scale_inv"]
    stored[f"{second}_scale_inv"] = torch.ones(1, 1)
    save_file(stored, tmp_path / "damaged.safetensors")
    (tmp_path / "damaged.safetensors").replace(folder / "model.safetensors")
    weights = find_model(ModelConfig(str(folder))).weights()
    with pytest.raises(UsageError, match="_scale_inv is missing"):
        weights[first]
    with pytest.raises(UsageError, match=r"scales of shape \(1, 1\)"):
        weights[second]


def test_the_fingerprint_follows_the_scales_and_not_the_folder(checkpoint, tmp_path):
    folder, _ = write_in_fp8(checkpoint("qwen3"), tmp_path / "fp8")
    same, other = (shutil.copytree(folder, tmp_path / name) for name in ("same", "other"))
    stored = load_file(folder / "model.safetensors")
    stored["model.layers.1.mlp.up_proj.weight_scale_inv"] *= 2
    save_file(stored, other / "model.safetensors", {"format": "pt"})
    first, second, third = (find_model(ModelConfig(str(x))).weights_fingerprint for x in (folder, same, other))
    assert first == second != third
