"""The trainer and the generator install what `FastPaths` promises a GPU. Here Triton's interpreter runs it, in fp32."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from spmd_rl.batch import Batch, Request, Sampling, Sequence
from spmd_rl.config import ModelConfig
from spmd_rl.errors import RunError
from spmd_rl.model.families import find_model
from spmd_rl.model.sites import sites_of
from spmd_rl.plan.fast_paths import FastPath, choose_fast_paths
from spmd_rl.plan.layout import EngineLayout
from spmd_rl.system.distributed import join

from support import adapters, oracle
from support.fast_paths import watch_paths
from support.int8_cache import logprobs_with_int8_cache
from support.ranks import on_ranks
from support.runs import new_generator, sample
from support.training import actual, expected, new_trainer

NEED_A_GPU = {FastPath.DECODE_GRAPHS, FastPath.STRIDES, FastPath.PROMPT_GRAPHS}
SHARING_A_PROMPT = Batch((Sequence.of([1, 7, 8], [9, 10]), Sequence.of([1, 7, 8], [11])))


def choose_as_on_a_gpu(model, _device_type, *args, **kwargs):
    in_bf16 = replace(model, options=replace(model.options, dtype="bf16"))
    paths = choose_fast_paths(in_bf16, "cuda", *args, **kwargs)
    return replace(paths, active=paths.active - NEED_A_GPU)


def use_the_gpus_paths():
    """vLLM's platform for CPUs would take its own attention, whatever it is told."""
    from vllm.platforms.cpu import CpuPlatform

    from spmd_rl.generator.attention import Backend
    from spmd_rl.trainer.megatron.mixer import Mixer

    Mixer.has_kernels = lambda *_: True
    for name, module in list(sys.modules.items()):
        if name.startswith("spmd_rl.") and vars(module).get("choose_fast_paths") is choose_fast_paths:
            module.choose_fast_paths = choose_as_on_a_gpu
    own_choice = CpuPlatform.get_attn_backend_cls

    def choose_backend(selected_backend, attn_selector_config, **others):
        if attn_selector_config.use_mla:
            return own_choice(selected_backend, attn_selector_config, **others)
        return ".".join(Backend.full_cls_name())

    CpuPlatform.get_attn_backend_cls = staticmethod(choose_backend)


def train_and_sample(folder):
    used = watch_paths()
    use_the_gpus_paths()
    with join() as mesh:
        trainer = new_trainer(folder, mesh)
        batch, sampled, _ = sample(new_generator(folder, trainer, mesh, samples=2), [[1, 7, 8], [20]], Sampling(), 2)
        _, _, gradients = actual(trainer, SHARING_A_PROMPT)
        return used, batch, sampled, gradients


@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "mistral-window",
        "moe",
        "glm",
        "gemma3",
        "gpt-oss",
        "hybrid",
        "qwen3.5-text",
        pytest.param("qwen3.5-moe", marks=pytest.mark.slow),
        pytest.param("deepseek", marks=pytest.mark.slow),
        pytest.param("gemma4-moe", marks=pytest.mark.slow),
        pytest.param("gemma4-small", marks=pytest.mark.slow),
    ],
)
def test_exactly_the_promised_paths_run_and_compute_as_hugging_face_does(checkpoint, name):
    folder = checkpoint(name)
    ((used, batch, sampled, gradients),) = on_ranks(1, train_and_sample, folder)
    assert used == choose_as_on_a_gpu(find_model(ModelConfig(str(folder))), "cpu", EngineLayout()).active
    np.testing.assert_allclose(sampled, oracle.scores(oracle.load(folder), batch)[0].detach(), atol=1e-4)
    oracle.assert_same_gradients(gradients, expected(folder, SHARING_A_PROMPT)[2])


def decode_with_an_adapter(folder):
    from spmd_rl.kernels import narrow_products

    use_the_gpus_paths()
    added = []
    begin_addition = narrow_products.begin_addition
    narrow_products.begin_addition = lambda *args: added.append(args[1] is not None) or begin_addition(*args)
    with join() as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh), mesh, samples=2)
        return *sample(generator, [[1, 7, 8], [20]], Sampling(), 3)[:2], added


@pytest.mark.parametrize("name", ["qwen2", pytest.param("qwen3.5-text", marks=pytest.mark.slow)])
def test_the_decode_pass_adds_an_adapter_in_its_own_kernels_as_peft_does(checkpoint, tmp_path, name):
    leaves = [*adapters.ALL, "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
    adapter = adapters.write_adapter(checkpoint(name), tmp_path / "adapter", leaves)
    ((batch, sampled, added),) = on_ranks(1, decode_with_an_adapter, adapter)
    assert set(added) == {True}
    wanted = oracle.scores(adapters.with_peft(checkpoint(name), adapter), batch)[0].detach()
    np.testing.assert_allclose(sampled, wanted, atol=1e-4)


def decode_beside_late_prompts(folder):
    use_the_gpus_paths()
    # The first outlasts the others, so prompts arrive while it has pending tokens. Two groups get used slots.
    prompts = [[1, 7, 8], [20, 21], [30], [5, 6, 7, 8], [5, 6, 7, 8], [9, 10], [9, 10]]
    lengths = [26, 3, 3, 3, 3, 2, 2]
    requests = [Request(np.array(each), lengths[at], at) for at, each in enumerate(prompts)]
    with join() as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh), mesh, samples=3)
        done = dict(generator.generate(requests, Sampling()))
    batch = Batch(tuple(Sequence.of(prompt, done[at].tokens) for at, prompt in enumerate(prompts)))
    return batch, np.concatenate([done[at].logprobs for at in range(len(prompts))])


@pytest.mark.slow
def test_a_delta_nets_pending_tokens_survive_passes_with_prompts_and_leave_with_their_sequence(checkpoint):
    folder = checkpoint("qwen3.5-text")
    ((batch, sampled),) = on_ranks(1, decode_beside_late_prompts, folder)
    assert batch.offsets[1] == 26
    np.testing.assert_allclose(sampled, oracle.scores(oracle.load(folder), batch)[0].detach(), atol=1e-4)


def count_runs_of_copies(folder):
    """On a GPU, vLLM would copy a block of each cache in so many runs."""
    from vllm.v1.worker import utils
    from vllm.v1.worker.gpu import model_runner

    counts = []

    def count_and_copy(caches, blocks, copies):
        for cache in caches:
            runs = utils._block_copy_runs(cache.unflatten(0, (blocks, -1)), np.array([[1], [2]]))  # noqa: SLF001
            counts.append(runs.shape[1])
        utils.copy_kv_cache_blocks_inplace(caches, blocks, copies)

    model_runner.copy_kv_cache_blocks_inplace = count_and_copy
    use_the_gpus_paths()
    with join() as mesh:
        sample(new_generator(folder, new_trainer(folder, mesh), mesh, samples=2), [[1, 7, 8]] * 2, Sampling(), 1)
    return counts


def test_a_groups_prompt_is_copied_in_one_run_for_each_block_and_layer(checkpoint):
    assert on_ranks(1, count_runs_of_copies, checkpoint("qwen3.5-text")) == [[1, 1, 1]]


def lay_out_in_bf16(folder):
    use_the_gpus_paths()
    with join() as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh, dtype="bf16"), mesh, samples=2, dtype="bf16")
        (mixer, *_) = (module for module in generator.module.modules() if hasattr(module, "in_proj_ba"))
        states = mixer.kv_cache[1]
        return [tensor.dtype for tensor in mixer.kv_cache[:5]], states.stride(0) * states.itemsize


def test_a_delta_nets_pending_tokens_are_in_fp16_and_its_pages_as_large_as_planned(checkpoint):
    folder = checkpoint("qwen3.5-text")
    ((dtypes, page_bytes),) = on_ranks(1, lay_out_in_bf16, folder)
    assert dtypes == [torch.bfloat16, torch.float32, torch.float16, torch.float16, torch.float32]
    assert find_model(ModelConfig(str(folder))).cache_bytes(tp=1, value_bytes=2).per_sequence == 3 * page_bytes


def decode_under_each_option(folder):
    from spmd_rl.generator import attention, cache_trial

    use_the_gpus_paths()
    cache_trial.round_as_int8 = attention.use_int8_cache
    with join() as mesh:
        options = {"samples": 2, "weights": "streamed", "kv_dtype": "int8", "weight_dtype": "int8"}
        generator = new_generator(folder, new_trainer(folder, mesh), mesh, **options)
        rounded = sample(generator, [[1, 7, 8]], Sampling(), 2)[:2]
        with generator.exact_weights():
            return rounded, sample(generator, [[1, 7, 8]], Sampling(), 2)[:2]


def test_the_kernels_read_an_int8_cache_and_int8_weights_which_a_validation_leaves_aside(checkpoint):
    folder = checkpoint("qwen3")
    ((rounded, exact),) = on_ranks(1, decode_under_each_option, folder)
    gaps = [np.abs(sampled - logprobs_with_int8_cache(folder, batch)) for batch, sampled in (rounded, exact)]
    assert 2e-3 < gaps[0].mean() < gaps[0].max() < 0.1
    assert gaps[1].max() < 2e-3  # the queries and attention's weights are in fp16


def decode_with_int8_weights(folder):
    use_the_gpus_paths()
    with join() as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh), mesh, samples=2, weight_dtype="int8")
        return sample(generator, [[1, 7, 8]], Sampling(), 3)[:2]


@pytest.mark.slow
def test_a_delta_nets_decode_steps_read_int8_weights(checkpoint):
    folder = checkpoint("qwen3.5-text")
    ((batch, sampled),) = on_ranks(1, decode_with_int8_weights, folder)
    gaps = np.abs(sampled - oracle.scores(oracle.load(folder), batch)[0].detach().numpy())
    assert 1e-3 < gaps[1:].max() < 0.1


def install_what_does_not_fit(folder):
    from spmd_rl.generator import decode_pass
    from spmd_rl.generator.products import Product, swap_product

    model = find_model(ModelConfig(str(folder)))
    with join() as mesh:
        vllm_model = new_generator(folder, new_trainer(folder, mesh), mesh).module
        with pytest.raises(RunError, match="decode pass: layer 0 lacks the fused heads"):
            decode_pass.install(vllm_model, model, 4)

        site = sites_of(model)[-1]
        swap_product(vllm_model, site, Product())
        with pytest.raises(ValueError, match="has a swapped product already"):
            swap_product(vllm_model, site, Product())


def test_a_path_that_cannot_be_installed_is_an_error(checkpoint):
    on_ranks(1, install_what_does_not_fit, checkpoint("llama"))
