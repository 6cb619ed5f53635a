"""Vision towers in whole runs: who shares one, what is written of it, what it costs, and what is refused."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from spmd_rl.compat import fused_tower_rope
from spmd_rl.config import ExportConfig, GRPOConfig, ModelConfig
from spmd_rl.errors import UsageError
from spmd_rl.export import export_model
from spmd_rl.model.families import find_model
from spmd_rl.model.tower import Tower, check_tower_weights
from spmd_rl.plan.footprint import Footprint, Workload
from spmd_rl.plan.residents import Residents
from spmd_rl.system.distributed import join

from support import runs, seeing, tiny
from support.ranks import on_ranks, printed


def flags(folder, scratch, *more):
    """Six rows have the same text, and each has its own picture."""
    rows = []
    for number in range(6):
        seeing.noise(number, 40, 24).save(scratch / f"{number}.png")
        rows.append({"prompt": [{"role": "user", "content": "what?"}], "images": [f"{number}.png"]})
    return runs.flags(folder, scratch, "--data.train", tiny.write_rows(scratch / "pictures.jsonl", rows), *more)


def train_and_count(flags, program="grpo"):
    """How many pictures each of the run's towers has encoded."""
    towers = []
    start = Tower.__init__
    Tower.__init__ = lambda tower, *given: towers.append(tower) or start(tower, *given)
    runs.train(flags, program)
    return [tower.encoded for tower in towers]


def weights(folder):
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model.state_dict()


def changed_parts(source, trained):
    before = weights(source)
    changed = [name for name, weight in weights(trained).items() if not torch.equal(weight, before[name])]
    return {name.split(".")[1] for name in changed if name.startswith("model.")}


def assert_generator_agreed(run):
    assert max(line["mismatch/mult_prob_error"] for line in tiny.read_lines(run / "metrics.jsonl")) < 1.001


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "program", "more"),
    [
        ("qwen3.5", "grpo", ["--loss.kl-coef", 0.1]),
        ("gemma3", "ppo", []),
        ("qwen3-vl-moe", "grpo", ["--lora.rank", 4, "--loss.kl-coef", 0.1]),
        ("qwen2.5-vl", "grpo", ["--quant.format", "nvfp4-w4a4"]),
    ],
)
def test_one_frozen_tower_serves_all_models_and_is_exported_as_it_was(seeing_model, tmp_path, name, program, more):
    folder = seeing_model(name)
    assert on_ranks(1, train_and_count, flags(folder, tmp_path, *more), program) == [[6]]
    assert "is frozen; --model.train-vision trains it too" in printed()
    assert_generator_agreed(tmp_path / "run")
    assert changed_parts(folder, tmp_path / "run/hf") == {"language_model"}
    processors = [AutoProcessor.from_pretrained(each) for each in (folder, tmp_path / "run/hf")]
    assert processors[0].to_dict() == processors[1].to_dict()


@pytest.mark.slow
def test_a_trained_tower_resumes_exactly_is_exported_and_can_be_evaluated(seeing_model, tmp_path):
    folder = seeing_model("smolvlm")
    given = flags(folder, tmp_path, "--model.train-vision", "--loss.kl-coef", 0.1)
    assert on_ranks(1, train_and_count, given) == [[6, 6]]  # the reference keeps the tower that it started with
    assert_generator_agreed(tmp_path / "run")
    assert changed_parts(folder, tmp_path / "run/hf") == {"text_model", "vision_model", "connector"}

    resumed = [*given, "--output-dir", tmp_path / "resumed"]
    on_ranks(1, runs.train, [*resumed, "--steps", 2])
    with pytest.raises(UsageError, match=r"another --model.train-vision"):
        on_ranks(1, runs.train, [word for word in resumed if word != "--model.train-vision"])
    on_ranks(1, runs.train, resumed)
    export_model(ExportConfig(checkpoint=str(tmp_path / "resumed"), output_dir=str(tmp_path / "exported")))
    torch.testing.assert_close(weights(tmp_path / "exported"), weights(tmp_path / "run/hf"), atol=0, rtol=0)

    texts = []
    for number, model in enumerate((tmp_path / "resumed", tmp_path / "exported", folder)):  # the first is a checkpoint
        options = {"model.name": model, "data.val": tmp_path / "pictures.jsonl", "rollout.max-new-tokens": 8}
        options |= {"reward.fn": f"{tmp_path}/reward.py:vowels", "output-dir": tmp_path / f"eval-{number}"}
        on_ranks(1, runs.train, runs.spelled(options), "eval")
        (samples,) = (tmp_path / f"eval-{number}").glob("*samples.jsonl")
        texts.append([line["completion"] for line in tiny.read_lines(samples)])
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.slow
def test_a_run_on_text_has_no_tower(seeing_model, tmp_path):
    assert on_ranks(1, train_and_count, runs.flags(seeing_model("qwen3-vl"), tmp_path, "--steps", 1)) == [[]]
    assert_generator_agreed(tmp_path / "run")


def test_training_the_tower_is_refused_where_it_cannot_be_done(seeing_model, checkpoint, tmp_path):
    folder = seeing_model("qwen3-vl")
    cases = {
        "needs a model with a vision tower": runs.flags(checkpoint("llama"), tmp_path),
        "needs pictures": runs.flags(folder, tmp_path),
        "cannot go with an adapter": flags(folder, tmp_path, "--lora.rank", 4),
        "needs the first 2 layers": flags(folder, tmp_path, "--parallel.pp", 2, "--parallel.stage-layers", 1, 3),
    }
    for message, given in cases.items():
        with pytest.raises(UsageError, match=f"--model.train-vision {message}"):
            runs.train([*given, "--model.train-vision", "--dry-run"])


def test_gemmas_pictures_are_refused_where_a_gpu_would_attend_to_them_causally(seeing_model, tmp_path):
    given = flags(seeing_model("gemma3"), tmp_path, "--dry-run", "--plan.gpus", 1)
    with pytest.raises(UsageError, match="need the generator's paged attention, but the model is in fp32"):
        runs.train([*given, "--model.dtype", "fp32"])


@pytest.mark.slow
def test_a_dry_run_and_a_rehearsal_count_a_trained_tower(seeing_model, tmp_path):
    given = flags(seeing_model("qwen3-vl"), tmp_path, "--model.train-vision", "--plan.gpus", 8)
    given += ["--parallel.tp", "2", "--parallel.pp", "2"]
    on_ranks(1, runs.train, [*given, "--dry-run"])
    assert "trains too" in printed()
    assert "vision towers" in printed()
    assert on_ranks(1, train_and_count, [*given, "--rehearse"])[0][0] > 0


def watch_a_layer(folder):
    """Return the bounds that a layer of the tower gets, and how often the compiled RoPE is called."""
    from transformers.models.qwen3_5 import modeling_qwen3_5

    fused_tower_rope.apply("qwen3_5")
    rotate = modeling_qwen3_5.apply_rotary_pos_emb_vision
    assert rotate.__wrapped__
    calls = []
    modeling_qwen3_5.apply_rotary_pos_emb_vision = lambda *given: calls.append(1) or rotate(*given)
    with join() as mesh:
        tower = seeing.new_tower(find_model(ModelConfig(str(folder))), mesh)
    bounds = []
    tower.module.visual.blocks[0].register_forward_pre_hook(
        lambda _, __, given: bounds.append(given["cu_seqlens"]), with_kwargs=True
    )
    pictures = seeing.chats_of(folder, [[seeing.noise(0, 16, 24), seeing.noise(1, 32, 32)]])[0].pictures
    tower.expect(pictures)
    tower.rows(pictures[0])
    return bounds, len(calls)


@pytest.mark.slow
def test_qwens_tower_takes_a_batch_with_our_bounds_and_our_compiled_rope(seeing_model):
    (bounds,), calls = on_ranks(1, watch_a_layer, seeing_model("qwen3.5"))[0]
    assert bounds.tolist() == [0, 4 * 6, 4 * 6 + 8 * 8]
    assert bounds.dtype == torch.int64  # transformers' own, which lie on the device, are int32
    assert calls == 2  # one for each layer


def test_a_tower_with_a_weight_too_few_or_too_many_is_refused(seeing_model, tmp_path):
    folder = shutil.copytree(seeing_model("smolvlm"), tmp_path / "model")
    stored = load_file(seeing_model("smolvlm") / "model.safetensors")
    name = "model.vision_model.post_layernorm.bias"
    cases = {
        "lack 1 of its vision tower's, such as vision_model.post_layernorm.bias": {
            key: weight for key, weight in stored.items() if key != name
        },
        "no place for 1 of its vision tower's weights": stored | {f"{name}2": torch.zeros(1)},
    }
    for message, tensors in cases.items():
        save_file(tensors, folder / "model.safetensors")
        with pytest.raises(UsageError, match=message):
            check_tower_weights(find_model(ModelConfig(str(folder))))


@pytest.mark.slow
def test_gemmas_tower_is_read_under_its_published_names(seeing_model, tmp_path):
    folder = shutil.copytree(seeing_model("gemma3"), tmp_path / "model")
    stored = load_file(seeing_model("gemma3") / "model.safetensors")
    published = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in stored.items()}
    save_file(published, folder / "model.safetensors")
    for name, weight in find_model(ModelConfig(str(folder))).tower_weights().items():
        assert torch.equal(weight, stored[name])


@pytest.mark.parametrize("train_vision", [False, True])
def test_the_plan_counts_the_tower_only_with_pictures(seeing_model, train_vision):
    folder = seeing_model("smolvlm")
    stored = load_file(folder / "model.safetensors")
    tower_bytes = sum(each.nbytes for name, each in stored.items() if "vision_model" in name or "connector" in name)
    model = find_model(ModelConfig(str(folder), train_vision=train_vision))

    def planned(picture_tokens):
        workload = Workload(3, 12, 50, 10, picture_tokens=picture_tokens)
        footprint = Footprint(model, workload, GRPOConfig(), 1, "cpu")
        return Residents(footprint, workload, GRPOConfig(), 1, "cpu").on_device("train", ())

    added = {name: size for name, size in planned(20).items() if name not in planned(0)}
    assert added.pop("vision tower") > tower_bytes
    assert added.pop("pictures' embeddings") >= 3 * 20 * 64 * 4
    assert added == ({"tower's gradients": tower_bytes, "tower's optimizer": 3 * tower_bytes} if train_vision else {})
