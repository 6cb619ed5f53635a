"""The trainer with pictures, against transformers' complete model from the pixels."""

import functools

import numpy as np
import pytest
import torch

from spmd_rl.batch import Batch, Sequence
from spmd_rl.config import LoraConfig, ModelConfig, OptimConfig, ParallelConfig
from spmd_rl.losses import Loss
from spmd_rl.model.families import find_model
from spmd_rl.system.distributed import join

from support import oracle, seeing
from support.ranks import on_ranks

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class WeightedLoss(Loss):
    def __init__(self, batch):
        self.weights = torch.randn(batch.token_count, generator=torch.Generator().manual_seed(1)) / batch.token_count

    def __call__(self, outputs):
        return {"loss": (outputs.take(self.weights) * outputs.logprobs).sum()}


def groups_of(folder):
    """Each chat has a group of completions, which share its prompt. One has a single completion."""
    rng = np.random.default_rng(0)
    chats = [chat for chat, size in zip(seeing.mixed_chats(folder), (3, 1, 2, 2), strict=True) for _ in range(size)]
    sequences = [Sequence.of(chat.prompt, rng.integers(5, 61, rng.integers(3, 15)), chat.pictures) for chat in chats]
    return chats, Batch(tuple(sequences))


def by_our_names(folder, tensors):
    """transformers' tensors of the text model, and those of the tower as a checkpoint has them."""
    text = f"model.{find_model(ModelConfig(str(folder))).vision.text_module}."
    named = {}
    for name, tensor in oracle.as_stored(tensors).items():
        if name.startswith((text, "lm_head")):
            named[name.replace(text, "model.")] = tensor
        else:
            named[name.replace("model.", "tower.", 1)] = tensor
    return named


@functools.cache
def expected(folder):
    chats, batch = groups_of(folder)
    pixels = seeing.Pixels(folder)
    logprobs = pixels.logprobs(chats, batch)
    (WeightedLoss(batch).weights * logprobs).sum().backward()
    gradients = {name: weight.grad for name, weight in pixels.model.named_parameters()}
    return batch, logprobs.detach(), by_our_names(folder, gradients)


def frozen_and_trained(folder, layout, batch, train):
    results = []
    with join(ParallelConfig(**layout)) as mesh:
        for train_vision in (False, True):
            trainer, tower = seeing.seeing_trainer(folder, mesh, train_vision=train_vision, train=train)
            logprobs = trainer.logprobs(batch)
            trainer.forward_backward(batch, WeightedLoss(batch), last=True)
            results.append((logprobs, trainer.gradients(), trainer.optim_step()["grad_norm"], tower.encoded))
    return results


def assert_matches_transformers(folder, ranks, layout, train=()):
    batch, logprobs, all_gradients = expected(folder)
    text_gradients = {name: gradient for name, gradient in all_gradients.items() if not name.startswith("tower.")}
    results = on_ranks(ranks, frozen_and_trained, folder, layout, batch, train)[0]
    for (found, gradients, norm, encoded), wanted in zip(results, (text_gradients, all_gradients), strict=True):
        torch.testing.assert_close(found, logprobs, atol=1e-4, rtol=0)
        assert norm == pytest.approx(torch.stack([each.norm() for each in wanted.values()]).norm().item(), rel=1e-4)
        # Softmax ignores a key's bias, so that gradient is rounding alone.
        for name in [name for name in wanted if name.startswith("tower.") and name.endswith("k_proj.bias")]:
            assert gradients.pop(name).abs().max() < 1e-6 > wanted[name].abs().max()
            wanted = {other: gradient for other, gradient in wanted.items() if other != name}
        oracle.assert_same_gradients(gradients, wanted)
        assert encoded <= 4  # each picture once, for two passes


@pytest.mark.parametrize("name", [name if name == "qwen3-vl" else slow(name) for name in seeing.SEEING])
def test_logprobs_and_gradients_are_those_of_transformers(seeing_model, name):
    assert_matches_transformers(seeing_model(name), 1, {})


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}], ids=str)
@pytest.mark.parametrize("name", [name for name in seeing.SEEING if name != "gemma4-small"])  # which refuses both
def test_so_they_are_under_tp_and_pp(seeing_model, name, layout):
    assert_matches_transformers(seeing_model(name), 2, layout, {"micro_batch_tokens": 128})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks", "layout", "train"),
    [
        ("qwen3-vl", 2, {"tp": 2, "sp": True}, {"recompute": True}),
        ("qwen3-vl", 2, {"cp": 2}, {"share_prompts": False}),
        ("qwen3-vl-moe", 2, {"ep": 2}, {"micro_batch_tokens": 64}),  # some micro-batches have no picture
        ("gemma3", 2, {"cp": 2}, {}),
    ],
    ids=str,
)
def test_so_they_are_in_the_other_layouts(seeing_model, name, ranks, layout, train):
    assert_matches_transformers(seeing_model(name), ranks, layout, train)


def logprobs_with(folder, layout, batch, options):
    with join(ParallelConfig(**layout)) as mesh:
        trainer, _ = seeing.seeing_trainer(folder, mesh, **options)
        return trainer.logprobs(batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "layout", "options"),
    [(2, {"pp": 2, "vpp": 2}, {}), (1, {}, {"kept_tokens": 0}), (1, {}, {"lora": LoraConfig(rank=4)})],
    ids=["deep features on two ranks", "no room to keep rows", "a new adapter"],
)
def test_a_frozen_tower_gives_the_same_logprobs_with(seeing_model, ranks, layout, options):
    folder = seeing_model("qwen3-vl")
    batch, logprobs, _ = expected(folder)
    for found in on_ranks(ranks, logprobs_with, folder, layout, batch, options):
        torch.testing.assert_close(found, logprobs, atol=1e-4, rtol=0)


def score_after_encoding_on_one_rank(folder, batch, encoding_rank):
    with join() as mesh:
        trainer, tower = seeing.seeing_trainer(folder, mesh)
        for sequence in batch.sequences if mesh.rank == encoding_rank else ():  # as that rank's generator would
            for picture in sequence.pictures:
                tower.rows(picture)
        return trainer.logprobs(batch), tower.encoded


@pytest.mark.slow
def test_a_picture_that_one_rank_has_encoded_is_sent_to_the_others(seeing_model):
    folder = seeing_model("qwen3-vl")
    batch, logprobs, _ = expected(folder)
    results = on_ranks(3, score_after_encoding_on_one_rank, folder, batch, 1)
    assert [encoded for _, encoded in results] == [0, 4, 0]
    for found, _ in results:
        torch.testing.assert_close(found, logprobs, atol=1e-4, rtol=0)


def train_adapter(folder, batch, out):
    with join() as mesh:
        trainer, _ = seeing.seeing_trainer(folder, mesh, OptimConfig(lr=1e-2), lora=LoraConfig(rank=4))
        trainer.forward_backward(batch, WeightedLoss(batch), last=True)
        trainer.optim_step()
        trainer.save_adapter(out)
        reloaded, _ = seeing.seeing_trainer(folder, mesh, lora=LoraConfig(adapter=str(out)))
        return trainer.logprobs(batch), reloaded.logprobs(batch)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl-moe", "qwen2.5-vl"])
def test_an_adapter_that_has_trained_on_pictures_loads_here_and_in_peft(seeing_model, tmp_path, name):
    from peft import PeftModel
    from transformers import AutoImageProcessor

    folder = seeing_model(name)
    chats, batch = groups_of(folder)
    trained, reloaded = on_ranks(1, train_adapter, folder, batch, tmp_path)[0]
    assert (trained - expected(folder)[1]).abs().max() > 0.01
    pixels = seeing.Pixels(folder)
    PeftModel.from_pretrained(pixels.model, tmp_path)  # which changes the model in place
    assert (
        AutoImageProcessor.from_pretrained(tmp_path).to_dict() == AutoImageProcessor.from_pretrained(folder).to_dict()
    )
    for found in (trained, reloaded):
        torch.testing.assert_close(found, pixels.logprobs(chats, batch).detach(), atol=1e-4, rtol=0)


ADAM = {"lr": 1e-2, "eps": 1e-3}


def update_and_save(folder, layout, batch, saved, out, offload):
    with join(ParallelConfig(**layout)) as mesh:
        optim = OptimConfig(**ADAM, clip_grad=0.1)
        trainer, _ = seeing.seeing_trainer(folder, mesh, optim, train_vision=True, saved=saved, offload=offload)
        trainer.forward_backward(batch, WeightedLoss(batch), last=True)
        trainer.optim_step()
        trainer.save(out / "state")
        trainer.save_hf(out / "hf")
        return trainer.logprobs(batch)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl-moe", "qwen2.5-vl", "gemma3", "gemma4"])
def test_a_trained_tower_is_clipped_updated_resumed_in_another_layout_and_exported(seeing_model, tmp_path, name):
    folder = seeing_model(name)
    chats, batch = groups_of(folder)
    pixels = seeing.Pixels(folder)
    adam = torch.optim.Adam(pixels.model.parameters(), **ADAM)
    for _ in range(2):
        adam.zero_grad()
        (WeightedLoss(batch).weights * pixels.logprobs(chats, batch)).sum().backward()
        assert torch.nn.utils.clip_grad_norm_(pixels.model.parameters(), 0.1) > 0.1
        adam.step()

    for part in ("first/state", "first/hf", "second/state", "second/hf"):
        (tmp_path / part).mkdir(parents=True)
    on_ranks(2, update_and_save, folder, {}, batch, None, tmp_path / "first", False)
    saved = tmp_path / "first/state"
    for found in on_ranks(2, update_and_save, folder, {"pp": 2}, batch, saved, tmp_path / "second", True):
        torch.testing.assert_close(found, pixels.logprobs(chats, batch).detach(), atol=1e-4, rtol=0)
    exported, report = type(pixels.model).from_pretrained(tmp_path / "second/hf", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(exported.state_dict(), pixels.model.state_dict(), atol=1e-5, rtol=0)
    wanted = by_our_names(folder, exported.state_dict())
    for key, weight in find_model(ModelConfig(str(tmp_path / "second/hf"))).weights().items():
        assert torch.equal(weight, wanted[key])
