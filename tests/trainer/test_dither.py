"""Where the fp32 masters of bf16 weights start."""

import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from spmd_rl.config import OptimConfig, QuantConfig
from spmd_rl.trainer.dither import dither
from spmd_rl.trainer.slices import Box

from support.ranks import on_ranks
from support.training import stored, update_and_save


def dithered(weight, name="x", seed=0):
    master = weight.float().clone()
    shape = tuple(weight.shape)
    dither(master, Box(name, shape, (0,) * len(shape), shape, 0), seed)
    return master


def bits(tensor):
    return tensor.view(torch.int16 if tensor.dtype == torch.bfloat16 else torch.int32)


def test_every_finite_bf16_value_rounds_back_and_zeros_stay():
    weights = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    weights = weights[weights.isfinite()].repeat(80)  # more than one chunk, and offsets at both ends of the range
    masters = dithered(weights)
    assert torch.equal(bits(masters.bfloat16()), bits(weights))
    offsets = bits(masters) - bits(weights.float())
    assert (offsets.min(), offsets.max()) == (-32767, 32767)
    assert not offsets[weights == 0].any()


@pytest.mark.parametrize("weight", [0.3, 1.0, -0.5])  # below a power of two, the grid is twice as fine
@pytest.mark.parametrize("update", [1e-4, -1e-4])
def test_an_update_far_below_the_grid_moves_the_mean_weight_by_as_much(weight, update):
    weights = torch.full((1000, 1000), weight, dtype=torch.bfloat16)
    assert torch.equal((weights.float() + update).bfloat16(), weights)
    moved = (dithered(weights) + update).bfloat16().double() - weights.double()
    assert moved.mean().item() == pytest.approx(update, rel=0.03)


def test_seeds_tensors_and_neighbours_have_unrelated_offsets():
    ones = torch.full((100_001,), 1.5)
    first = dithered(ones)
    series = [first[:-1], first[1:], dithered(ones, seed=1)[1:], dithered(ones, name="y")[1:]]
    assert (torch.stack(series).double().corrcoef() - torch.eye(4)).abs().max() < 0.015


@given(st.integers(0, 5), st.integers(0, 7), st.integers(1, 4), st.integers(1, 4))
def test_any_box_gets_the_offsets_that_the_whole_tensor_has_there(row, column, rows, columns):
    weights = torch.full((9, 11), 1.5)
    at = (slice(row, row + rows), slice(column, column + columns))
    part = weights[at].clone()
    dither(part, Box("x", (9, 11), (row, column), (rows, columns), 5), 0)
    assert torch.equal(part, dithered(weights)[at])


def first_masters(folder, scratch, ranks=1, layout=None, **options):
    on_ranks(ranks, update_and_save, folder, layout or {}, None, {scratch: 0}, **{"dtype": "bf16"} | options)
    return stored(scratch)["weight"]


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("qwen3-bf16", [(3, {}), (4, {"tp": 2, "pp": 2})]),  # tied embeddings, which both stages hold
        ("hybrid-bf16", [(2, {"tp": 2}), (2, {"ep": 2})]),
    ],
)
def test_the_masters_round_to_the_checkpoint_bit_for_bit_in_two_layouts_alike(checkpoint, tmp_path, name, layouts):
    folder = shutil.copytree(checkpoint(name), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights |= {key: weights[key].bfloat16() for key in weights if key.endswith(".gate.weight")}  # stored in fp32
    weights[next(key for key in weights if "o_proj" in key)][::2] = 0
    save_file(weights, folder / "model.safetensors")
    one, other = (first_masters(folder, tmp_path / str(i), *each) for i, each in enumerate(layouts))
    torch.testing.assert_close(one, other, atol=0, rtol=0)

    assert one.keys() == weights.keys()
    for key, weight in weights.items():
        assert torch.equal(bits(one[key].to(weight.dtype)), bits(weight)), key
        has_moved = one[key] != weight.float()
        assert not has_moved[weight == 0].any()
        is_frozen = key.endswith("e_score_correction_bias")
        assert has_moved[weight != 0].float().mean() == pytest.approx(0 if is_frozen else 1, abs=0.01), key


def test_the_seed_decides_the_dither_and_fp32_or_the_option_turns_it_off(checkpoint, tmp_path):
    folder = checkpoint("qwen3-bf16")
    key = "model.layers.1.mlp.up_proj.weight"
    weight = load_file(folder / "model.safetensors")[key]
    assert torch.equal(first_masters(folder, tmp_path / "seed", seed=3)[key], dithered(weight, key, 3))
    assert torch.equal(first_masters(folder, tmp_path / "off", optim=OptimConfig(dither=False))[key], weight.float())
    assert torch.equal(first_masters(folder, tmp_path / "fp32", dtype="fp32")[key], weight.float())


@pytest.mark.parametrize("quant", [None, QuantConfig(format="nvfp4-w4a16")], ids=["plain", "quantized"])
def test_the_model_is_the_same_after_an_update_of_nothing_and_a_resume_keeps_its_masters(checkpoint, tmp_path, quant):
    def run(saved, saves, dither=True, seed=0):
        options = {"dtype": "bf16", "quant": quant, "offload": True, "seed": seed}
        optim = OptimConfig(lr=0.0, dither=dither)
        return on_ranks(1, update_and_save, checkpoint("qwen3-bf16"), {}, saved, saves, optim, **options)[0]

    first, plain, resumed = (tmp_path / name for name in ("first", "plain", "resumed"))
    assert torch.equal(run(None, {first: 1}), run(None, {plain: 1}, dither=False))
    assert not any(map(torch.equal, stored(first)["weight"].values(), stored(plain)["weight"].values()))
    run(first, {resumed: 0}, seed=1)
    torch.testing.assert_close(stored(resumed), stored(first), atol=0, rtol=0)
