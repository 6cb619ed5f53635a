"""What the cache holds for recurrent layers and for windows, with strides and under preemption."""

import numpy as np
import pytest

from spmd_rl.batch import Batch, Request, Sampling, Sequence
from spmd_rl.config import ModelConfig
from spmd_rl.model.families import find_model
from spmd_rl.plan.windows import cached_windows
from spmd_rl.system.distributed import join

from support import oracle, tiny
from support.decoding import calling_again
from support.ranks import on_ranks
from support.runs import new_generator
from support.training import new_trainer

GROUP = 4


class Passes:
    """Counts the prompts' tokens that the engine computes, its preemptions, and the most blocks that it holds."""

    def __init__(self, scheduler):
        self.prefilled = 0
        self.preemptions = 0
        self.most_blocks = 0
        self.longest_stride = 0
        self._scheduler = scheduler
        self._schedule = scheduler.schedule
        scheduler.schedule = self._watch

    def _watch(self, *args):
        scheduler = self._scheduler
        scheduled = self._schedule(*args)
        for name, count in scheduled.num_scheduled_tokens.items():
            request = scheduler.requests[name]
            self.prefilled += count * (request.num_computed_tokens <= request.num_prompt_tokens)
        pool = scheduler.kv_cache_manager.block_pool
        self.most_blocks = max(self.most_blocks, pool.num_gpu_blocks - 1 - pool.get_num_free_blocks())
        self.preemptions += len(scheduled.preempted_req_ids)
        self.longest_stride = max(self.longest_stride, scheduler.stride)
        return scheduled

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


def sample_groups(folder, prompt_lengths, new_tokens, pass_tokens=2048, kv_cache_bytes=2**22, samples=32):
    from spmd_rl.generator import strides

    rng = np.random.default_rng(0)
    prompts = [prompt for length in prompt_lengths for prompt in [rng.integers(5, 61, length)] * GROUP]
    requests = [Request(prompt, new_tokens, seed, wants_routes=True) for seed, prompt in enumerate(prompts)]
    with join() as mesh:
        trainer = new_trainer(folder, mesh)
        generator = new_generator(folder, trainer, mesh, kv_cache_bytes=kv_cache_bytes, samples=samples, longest=200)
        scheduler = generator.scheduler
        model = find_model(ModelConfig(str(folder)))
        strides.apply(scheduler, generator.runner, calling_again(generator.module), model, kv_cache_bytes)
        scheduler.admit_in_batches()
        scheduler.max_num_scheduled_tokens = pass_tokens
        passes = Passes(scheduler)
        done = dict(generator.generate(requests, Sampling()))
    return prompts, [done[at] for at in range(len(prompts))], passes


def run_and_check(folder, *arguments):
    """Hugging Face's model gives the expected logprobs and routes."""
    ((prompts, completions, passes),) = on_ranks(1, sample_groups, folder, *arguments)
    model = oracle.load(folder)
    batch = Batch(tuple(Sequence.of(x, y.tokens) for x, y in zip(prompts, completions, strict=True)))
    sampled = np.concatenate([each.logprobs for each in completions])
    np.testing.assert_allclose(sampled, oracle.scores(model, batch)[0].detach(), atol=1e-4)
    assert len({each.tokens[0] for each in completions[:GROUP]}) > 1
    if find_model(ModelConfig(str(folder))).experts:
        for sequence, completion in zip(batch.sequences, completions, strict=True):
            wanted = oracle.choices(model, sequence.tokens[:-1])
            layers = completion.routes.any(axis=(0, 2))  # those with experts
            np.testing.assert_array_equal(np.sort(completion.routes[:, layers]), wanted)
    assert passes.longest_stride == 8
    return passes


@pytest.mark.parametrize(
    ("name", "pass_tokens"),
    [("hybrid", 2048), pytest.param("qwen3.5-text", 48, marks=pytest.mark.slow)],  # the second cuts prompts in pieces
)
def test_a_recurrent_model_prefills_a_groups_prompt_once(checkpoint, name, pass_tokens):
    lengths = [40, 1, 2, 33, 150, 32]  # which end at the start, within and at the end of a block
    passes = run_and_check(checkpoint(name), lengths, 10, pass_tokens)
    assert passes.prefilled == sum(length - 1 + GROUP for length in lengths)  # each sample computes the last token


@pytest.mark.slow
def test_later_prompts_do_not_take_the_seats_of_a_group_that_waits_for_its_prefill(checkpoint):
    passes = run_and_check(checkpoint("hybrid-dense"), [20] * 6, 10, 2048, 2**22, 2 * GROUP)
    assert passes.prefilled == 6 * (19 + GROUP)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kv_cache_bytes"), [("hybrid", 40 * 2**13), ("gpt-oss", 30 * 2**13), ("gemma4-moe", 26 * 2**15)]
)
def test_shared_prompts_and_their_routes_survive_a_full_cache(checkpoint, name, kv_cache_bytes):
    assert run_and_check(checkpoint(name), [40, 17, 70], 60, 2048, kv_cache_bytes).preemptions > 0


@pytest.mark.parametrize(
    ("name", "complete_layers", "window_layers"),
    [("gpt-oss", 1, 1), pytest.param("mistral-window", 0, 1, marks=pytest.mark.slow)],
)
def test_a_windows_layers_keep_only_their_window(checkpoint, name, complete_layers, window_layers):
    """The layers are counted in vLLM's groups. A window of 11 tokens, with two strides, touches at most 3 blocks."""
    passes = run_and_check(checkpoint(name), [100], 90)
    assert passes.prefilled == 100 + (GROUP - 1) * 4  # the others begin after the prompt's last full block
    complete_blocks = 6 + GROUP * 7  # a stride may reach beyond the 190th token
    assert passes.most_blocks <= complete_layers * complete_blocks + window_layers * GROUP * 3


def blocks_of_engine(folder, kv_cache_bytes):
    with join() as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh), mesh, kv_cache_bytes=kv_cache_bytes, longest=400)
        config = generator.scheduler.kv_cache_config
    return config.num_blocks, [(group.manager_cls.__name__, group.block_size) for group in config.kv_cache_groups]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4-small"])
def test_the_plan_pads_the_layers_as_vllm_does(tmp_path, name):
    kinds = ["sliding_attention"] * 5 + ["full_attention"] * 2
    if name == "gemma4-small":  # whose last four layers have no cache
        kinds += kinds[-4:]
    folder = tiny.write_model(name, tmp_path, num_hidden_layers=len(kinds), layer_types=kinds)
    ((blocks, groups),) = on_ranks(1, blocks_of_engine, folder, 2**22)
    model = find_model(ModelConfig(str(folder)))
    windows = cached_windows(model, 400)
    token_bytes = model.cache_bytes(1, 4).per_token
    for share, manager in ((windows.window_share, "SlidingWindow"), (windows.complete_share, "FullAttention")):
        by_group = [2**22 / blocks / block_size for kind, block_size in groups if kind == f"{manager}Manager"]
        assert share * token_bytes == pytest.approx(sum(by_group))
