"""The generator with pictures, against transformers' complete model from the pixels."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from spmd_rl.batch import Request, Sampling
from spmd_rl.config import ModelConfig, OptimConfig, ParallelConfig
from spmd_rl.model.families import find_model
from spmd_rl.system.distributed import join

from support import seeing
from support.decoding import Watch
from support.ranks import on_ranks
from support.runs import new_generator

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def stride_as_in_graphs(generator, model):
    """A graph runs the model's hooks again too, on the buffers that the runner gave it."""
    from vllm.forward_context import get_forward_context, override_forward_context

    from spmd_rl.generator import strides

    last = {}

    def remember(_, __, given):
        last.update(given=given, context=get_forward_context())

    def again(_):
        with override_forward_context(last["context"]):
            return generator.module(**last["given"])

    generator.module.register_forward_pre_hook(remember, with_kwargs=True, prepend=True)
    strides.apply(generator.scheduler, generator.runner, again, model, 0)


def sample_twice(folder, chats, layout, rollout):
    """First at ease. Then in another order, with prompts cut into pieces of 24 tokens, in strides, and preempted."""
    with join(ParallelConfig(**layout)) as mesh:
        trainer, tower = seeing.seeing_trainer(folder, mesh)
        longest = seeing.room_for(chats)
        generator = new_generator(folder, trainer, mesh, longest=longest, tower=tower, **rollout)
        first = seeing.sample_chats(generator, chats)
        padding = generator.runner.input_buffers.input_ids  # which a graph of more sequences would look up
        assert padding.max() < find_model(ModelConfig(str(folder))).padded_vocab_size

        scheduler = generator.scheduler
        scheduler.max_num_scheduled_tokens = 24 if longest == 256 else 80  # a piece must hold a picture of Gemma 4's
        model = find_model(ModelConfig(str(folder)))
        if model.mixer is None:
            stride_as_in_graphs(generator, model)
            pool = scheduler.kv_cache_manager.block_pool
            held = pool.get_new_blocks(pool.get_num_free_blocks() - (16 if longest == 256 else 36))
            scheduler.reset_prefix_cache = lambda *_, reset=scheduler.reset_prefix_cache: (
                pool.free_blocks(held),
                reset(),
            )[1]
        watch = Watch(scheduler)
        second = seeing.sample_chats(generator, chats[::-1], new_tokens=40)
        assert watch.preemptions or model.mixer
        trainer.logprobs(second[0])
        return first, second, tower.encoded


def assert_matches_transformers(folder, ranks, layout, rollout):
    chats = [chat for chat in seeing.mixed_chats(folder) for _ in range(2)]
    first, second, encoded = on_ranks(ranks, sample_twice, folder, chats, layout, rollout)[-1]
    assert encoded == 4  # for two rollouts and the trainer
    pixels = seeing.Pixels(folder)
    for (batch, logprobs), order in ((first, chats), (second, chats[::-1])):
        with torch.no_grad():
            np.testing.assert_allclose(logprobs, pixels.logprobs(order, batch), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [name if name == "qwen3-vl" else slow(name) for name in seeing.SEEING])
def test_logprobs_are_those_of_transformers(seeing_model, name):
    assert_matches_transformers(seeing_model(name), 1, {}, {})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layout"), [("qwen3-vl-moe", {"tp": 2}), ("qwen2.5-vl", {"pp": 2})], ids=str)
def test_so_they_are_under_tp_and_with_streamed_weights(seeing_model, name, layout):
    assert_matches_transformers(seeing_model(name), 2, layout, {})


@pytest.mark.slow
def test_so_they_are_with_qwen25s_configuration_in_its_published_form(seeing_model, tmp_path):
    folder = shutil.copytree(seeing_model("qwen2.5-vl"), tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())
    text = settings.pop("text_config")
    rope = text.pop("rope_parameters")
    del text["head_dim"], text["layer_types"], text["tie_word_embeddings"]
    text |= {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    (folder / "config.json").write_text(json.dumps(text | settings | {"sliding_window": 32768}))
    assert_matches_transformers(folder, 1, {}, {})


def sample_around_an_update(folder, chats):
    with join(ParallelConfig(pp=2)) as mesh:
        trainer, tower = seeing.seeing_trainer(folder, mesh, OptimConfig(lr=1e-2), train_vision=True)
        generator = new_generator(folder, trainer, mesh, longest=256, tower=tower)
        batch, _ = seeing.sample_chats(generator, chats)
        before = tower.rows(chats[0].pictures[0])
        trainer.forward_backward(batch, lambda outputs: {"loss": outputs.logprobs.sum()})
        trainer.optim_step()
        generator.wake()
        batch, sampled = seeing.sample_chats(generator, chats)
        return sampled, trainer.logprobs(batch), (tower.rows(chats[0].pictures[0]) - before).abs().max()


@pytest.mark.slow
def test_the_generator_on_every_stage_sees_with_the_updated_tower(seeing_model):
    folder = seeing_model("smolvlm")
    for sampled, trained, change in on_ranks(2, sample_around_an_update, folder, seeing.mixed_chats(folder)):
        assert change > 0.01
        np.testing.assert_allclose(sampled, trained, atol=1e-4, rtol=0)


def refuse_bad_prompts(folder, chat):
    with join() as mesh:
        trainer, tower = seeing.seeing_trainer(folder, mesh)
        generator = new_generator(folder, trainer, mesh, tower=tower)
        with pytest.raises(ValueError, match="not among their `pictures`"):
            list(generator.generate([Request(chat.prompt, 4, 0)], Sampling()))
        with pytest.raises(ValueError, match="cannot end with a picture"):
            list(generator.generate([Request(chat.pictures[0].ids, 4, 0, pictures=chat.pictures)], Sampling()))


@pytest.mark.slow
def test_a_prompt_that_would_be_read_wrongly_is_refused(seeing_model):
    folder = seeing_model("smolvlm")
    on_ranks(1, refuse_bad_prompts, folder, seeing.mixed_chats(folder)[0])


def sample_and_score(folder, chats):
    with join() as mesh:
        trainer, tower = seeing.seeing_trainer(folder, mesh)
        generator = new_generator(folder, trainer, mesh, kv_cache_bytes=2**26, tower=tower)
        batch, sampled = seeing.sample_chats(generator, chats)
        return batch, sampled, trainer.logprobs(batch)


@pytest.mark.slow
def test_the_real_smolvlm_matches_transformers():
    contents = []
    for colour in ("red", "blue"):
        image = Image.new("RGB", (512, 512), "white")
        ImageDraw.Draw(image).ellipse((100, 100, 400, 400), fill=colour)
        contents.append([image, "Describe this picture."])
    chats = seeing.chats_of(SMOLVLM, contents, max_pixels=512 * 512)
    batch, sampled, trained = on_ranks(1, sample_and_score, SMOLVLM, chats)[0]
    with torch.no_grad():
        wanted = seeing.Pixels(SMOLVLM, size={"longest_edge": 512}).logprobs(chats, batch)
    np.testing.assert_allclose(sampled, wanted, atol=1e-4, rtol=0)
    np.testing.assert_allclose(trained, wanted, atol=1e-4, rtol=0)
