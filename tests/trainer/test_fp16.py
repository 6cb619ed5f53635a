"""`--model.dtype fp16`: the loss scale, what overflows, and what is stored."""

import json
import math
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from spmd_rl import Batch, Distill, launch
from spmd_rl.config import ExportConfig, ModelConfig, OptimConfig, ParallelConfig
from spmd_rl.errors import RunError, UsageError
from spmd_rl.export import export_model
from spmd_rl.model.families import find_model
from spmd_rl.model.merge import merge_weight
from spmd_rl.model.write import write_config
from spmd_rl.system.distributed import join
from spmd_rl.trainer.dither import dither
from spmd_rl.trainer.loss_scale import LossScale
from spmd_rl.trainer.slices import Box

from support import oracle, runs, tiny
from support.ranks import on_gpus, on_ranks
from support.training import ADAM, EverythingLoss, actual, expected, mixed_batch, new_trainer, with_routes_of

SLOW = pytest.mark.slow


def test_the_scale_shrinks_at_an_overflow_and_doubles_after_200_sound_updates():
    scale = LossScale()
    scale.begin(1000)
    scale.begin(5)
    seen = [scale.value]
    for is_finite, count in [(True, 199), (False, 1), (True, 199), (True, 1), (False, 9)]:
        for _ in range(count):
            scale.note_update(is_finite)
        seen.append(scale.value)
    assert seen == [1024, 1024, 256, 256, 512, 1]


def results(folder, layout, options, batch):
    with join(ParallelConfig(**layout)) as mesh:
        return actual(new_trainer(folder, mesh, dtype="fp16", **options), batch, mesh.device)


@pytest.mark.parametrize(
    ("name", "run", "ranks", "layout", "options"),
    [
        ("qwen3", on_ranks, 1, {}, {}),
        pytest.param("qwen3", on_ranks, 2, {}, {"offload": True}, marks=SLOW),
        pytest.param("qwen2", on_ranks, 2, {"pp": 2}, {"recompute": True}, marks=SLOW),
        pytest.param("qwen2", on_ranks, 2, {"tp": 2, "sp": True}, {}, marks=SLOW),
        pytest.param("moe", on_ranks, 2, {"ep": 2}, {"replays": True}, marks=SLOW),
        pytest.param("qwen3-wide-heads", on_gpus, 1, {}, {}, marks=pytest.mark.gpu),
        pytest.param("moe", on_gpus, 1, {}, {}, marks=pytest.mark.gpu),
    ],
)
def test_the_gradient_is_unscaled_and_near_that_of_fp32(checkpoint, name, run, ranks, layout, options):
    batch = mixed_batch()
    wanted_logprobs, wanted_metrics, wanted = expected(checkpoint(name), batch)
    if options.get("replays"):  # one token's second and third expert are so near that the CPU's fp16 swaps them
        batch = with_routes_of(oracle.load(checkpoint(name)), batch)
    norm = torch.stack([each.norm() for each in wanted.values()]).norm()
    for logprobs, metrics, gradients in run(ranks, results, checkpoint(name), layout, options, batch):
        assert (logprobs - wanted_logprobs).abs().mean() < 0.005
        assert metrics["loss_scale"] == 128  # the batch has 100 tokens
        assert metrics["loss"] == pytest.approx(wanted_metrics["loss"], abs=0.01)
        assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=0.01)
        assert torch.stack([(gradients[name] - each).norm() for name, each in wanted.items()]).norm() < 0.03 * norm


def updates(trainer, count, factor):
    batch = mixed_batch()
    lines = []
    for _ in range(count):
        trainer.forward_backward(batch, lambda outputs: {"loss": -factor * outputs.logprobs.sum() / batch.token_count})
        lines.append(trainer.optim_step())
    return lines


def overflow_and_resume(folder, state):
    optim = OptimConfig(**ADAM, max_skips=0)
    with join() as mesh:
        trainer = new_trainer(folder, mesh, optim, dtype="fp16")
        before = trainer.logprobs(mixed_batch())
        lines = updates(trainer, 1, 1e9)
        assert torch.equal(trainer.logprobs(mixed_batch()), before)
        lines += updates(trainer, 1, 1)
        trainer.save(state)
        resumed = new_trainer(folder, mesh, optim, dtype="fp16", saved=state)
        assert updates(resumed, 2, 1) == updates(trainer, 2, 1)
        torch.testing.assert_close(resumed.weights(), trainer.weights(), atol=0, rtol=0)
        with pytest.raises(RunError, match=r"update 8 is not finite.*--model.dtype bf16"):  # at 32, 8, 2 and 1
            updates(trainer, 9, 1e9)
        return lines


def test_an_overflow_skips_the_update_and_a_resumed_trainer_has_the_smaller_scale(checkpoint, tmp_path):
    ((skipped, sound),) = on_ranks(1, overflow_and_resume, checkpoint("qwen3"), tmp_path)
    assert (skipped["skipped_updates"], skipped["loss_scale"]) == (1, 128)
    assert (sound["skipped_updates"], sound["loss_scale"]) == (0, 32)
    assert math.isfinite(sound["grad_norm"])


def balancing_gradients(folder):
    from spmd_rl.config import TrainConfig
    from spmd_rl.trainer.megatron import Trainer

    found = []
    with join() as mesh:
        for dtype in ("fp32", "fp16"):
            model = find_model(ModelConfig(str(folder), dtype=dtype, router_aux_coef=1.0))
            trainer = Trainer(model, TrainConfig(micro_batch_tokens=64), OptimConfig(lr=0.0), mesh)
            trainer.forward_backward(mixed_batch(), lambda outputs: {"loss": 0 * outputs.logprobs.sum()})
            found.append(trainer.optim_step()["grad_norm"])
    return found


@SLOW
def test_the_routers_balancing_loss_is_scaled_too(checkpoint):
    ((wanted, found),) = on_ranks(1, balancing_gradients, checkpoint("moe"))
    assert found == pytest.approx(wanted, rel=0.05)


@SLOW
@pytest.mark.parametrize(
    ("name", "more"),
    [("qwen3", []), ("qwen3", ["--lora.rank", 4]), ("gpt-oss", []), ("hybrid", []), ("qwen3.5", [])],
)
def test_a_run_has_a_small_mismatch_and_exports_fp16(checkpoint, tmp_path, name, more):
    on_ranks(1, runs.train, runs.flags(checkpoint(name), tmp_path, "--model.dtype", "fp16", "--steps", 2, *more))
    for line in tiny.read_lines(tmp_path / "run" / "metrics.jsonl"):
        assert line["mismatch/mult_prob_error"] < 1.01
        assert line["loss_scale"] > 1
    export_model(ExportConfig(str(tmp_path / "run"), str(tmp_path / "exported")))
    final = load_file(tmp_path / "run" / "hf" / "model.safetensors")
    assert {weight.dtype for name, weight in final.items() if ".layers.0." in name} == {torch.float16}
    assert json.loads((tmp_path / "exported" / "config.json").read_text())["dtype"] == "float16"
    torch.testing.assert_close(load_file(tmp_path / "exported" / "model.safetensors"), final, atol=0, rtol=0)


def with_huge_activations(source, folder):
    shutil.copytree(source, folder)
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    for name in ("up_proj", "down_proj"):
        weights[f"model.layers.0.mlp.{name}.weight"] *= 1e4
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def overflowing_passes(folder):
    with join() as mesh:
        batch = mixed_batch()
        with pytest.raises(RunError, match=r"overflow fp16.*--model.dtype bf16"):
            new_trainer(folder, mesh, dtype="fp16").logprobs(batch)
        trainer = new_trainer(folder, mesh, dtype="fp16")
        with pytest.raises(RunError, match=r"overflow fp16"):
            trainer.forward_backward(batch, EverythingLoss(batch))
        generator = runs.new_generator(folder, trainer, mesh, dtype="fp16")
        with pytest.raises(RunError, match=r"overflow fp16"):
            runs.sample(generator, [[1, 7, 8]], batch.sampling)


def test_activations_beyond_fp16_stop_the_trainer_and_the_generator(checkpoint, tmp_path):
    on_ranks(1, overflowing_passes, with_huge_activations(checkpoint("qwen3"), tmp_path / "model"))


def test_a_family_that_always_overflows_is_refused_before_it_loads(checkpoint):
    with pytest.raises(UsageError, match=r"overflow fp16.*--model.dtype bf16"):
        find_model(ModelConfig(str(checkpoint("gemma3")), dtype="fp16"))


@pytest.mark.parametrize("program", ["eval", "grpo"])
def test_by_default_only_the_model_of_a_run_in_fp16_stays_in_fp16(checkpoint, tmp_path, capsys, program):
    model = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "one?", "answer": "1"}])
    given = {"model.name": model, "data.train": rows, "reward.fn": "last_number", "output-dir": tmp_path / "run"}

    def planned(dtype="auto"):
        launch.main([program, *runs.spelled(given | {"model.dtype": dtype, "plan.gpus": 1}), "--dry-run"])
        return re.search(r"(\w+) weights, on GPU", capsys.readouterr().out)[1]

    tiny.edit_config(model, dtype="float16")  # as many are published
    assert planned() == "bfloat16"
    write_config(find_model(ModelConfig(str(model), dtype="fp16")), model)
    assert (planned(), planned("bf16")) == ("float16", "bfloat16")
    tiny.edit_config(model, dtype="bfloat16")  # someone has converted it
    assert planned() == "bfloat16"
    shutil.copytree(checkpoint("gemma3"), model, dirs_exist_ok=True)
    write_config(find_model(ModelConfig(str(model))), model, stored_as=torch.float16)  # as `export --dtype fp16` does
    assert planned() == "bfloat16"


def teachers_logprobs(flags):
    class Watched(Distill):
        def log_samples(self, step, groups):
            found.extend([groups.batch.sequences, self.models.logprobs("teacher", groups.batch)])

    found = []
    Watched.train(Watched.options(flags))
    return found


def test_a_teacher_that_was_trained_in_fp16_is_not_rounded_to_the_students_bf16(checkpoint, tmp_path):
    teacher = shutil.copytree(checkpoint("qwen3"), tmp_path / "teacher")
    write_config(find_model(ModelConfig(str(teacher), dtype="fp16")), teacher)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one?"}])
    given = {"model.name": checkpoint("llama"), "teacher.name": teacher, "model.dtype": "bf16", "data.train": rows}
    given |= {"rollout.prompts-per-step": 1, "rollout.max-new-tokens": 20, "steps": 1, "output-dir": tmp_path / "run"}
    ((sequences, logprobs),) = on_ranks(1, teachers_logprobs, runs.spelled(given))
    exact, _ = oracle.scores(oracle.load(checkpoint("qwen3")), Batch(sequences))
    in_bf16, _ = oracle.scores(oracle.load(checkpoint("qwen3")).bfloat16().float(), Batch(sequences))
    assert (torch.from_numpy(logprobs) - exact).abs().mean() < (in_bf16 - exact).abs().mean() / 2


def test_a_weight_beyond_fp16_is_not_exported_as_infinity(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    weights = {name: weight.clone() for name, weight in load_file(model / "model.safetensors").items()}
    weights["model.layers.0.mlp.up_proj.weight"][0, 0] = 1e5
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    on_ranks(1, runs.train, runs.flags(model, tmp_path, "--steps", 1))
    with pytest.raises(UsageError, match=r"layers.0.mlp.up_proj.weight exceeds fp16's largest number"):
        export_model(ExportConfig(str(tmp_path / "run"), str(tmp_path / "exported"), dtype="fp16"))
    assert not list(tmp_path.glob("exported*"))


def test_dithered_masters_round_back_to_every_fp16_value():
    weights = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    weights = weights[weights.isfinite()].repeat(10)
    masters = weights.float()
    dither(masters, Box("x", (len(weights),), (0,), (len(weights),), 0), 0, dtype=torch.float16)
    assert torch.equal(masters.half(), weights)
    assert (masters.view(torch.int32) - weights.float().view(torch.int32)).max() == 2**12 - 1


def test_a_merged_adapter_far_below_fp16s_grid_moves_the_mean_weight_by_as_much():
    weight = torch.full((1000, 1000), 0.75, dtype=torch.float16)
    factors = {"x.lora_A.weight": torch.ones(1, 1000), "x.lora_B.weight": torch.ones(1000, 1)}
    merged = merge_weight("x.weight", weight, factors, 2e-5)
    assert merged.dtype == torch.float16
    assert (merged.double() - 0.75).mean() == pytest.approx(2e-5, rel=0.03)
