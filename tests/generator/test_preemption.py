"""A full cache under asynchronous scheduling, where a sample can end after it has lost its blocks."""

import numpy as np
import pytest

from spmd_rl.batch import Batch, Request, Sampling, Sequence
from spmd_rl.system.distributed import join

from support import decoding, oracle, runs, tiny
from support.ranks import on_ranks
from support.training import new_trainer


def sample_in_a_full_cache(folder, stop_ids, stop_texts):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(10, 60, rng.integers(3, 30)) for _ in range(96)]
    requests = [Request(prompt, 40, seed, wants_routes=True, stop=stop_texts) for seed, prompt in enumerate(prompts)]
    with join() as mesh:
        generator = runs.new_generator(folder, new_trainer(folder, mesh), mesh, stop_ids, kv_cache_bytes=24 * 2**14)
        watch = decoding.Watch(generator.scheduler)
        done = dict(generator.generate(requests, Sampling()))
    return prompts, [done[at] for at in range(len(prompts))], watch.ended_while_preempted


@pytest.mark.parametrize(("stop_ids", "stop_texts"), [([tiny.EOS, 9, 10, 11], ()), ([], ("d", "e", "f"))])
def test_an_moes_sample_that_ends_while_preempted_has_its_logprobs_and_routes(checkpoint, stop_ids, stop_texts):
    ((prompts, completions, ended),) = on_ranks(1, sample_in_a_full_cache, checkpoint("moe"), stop_ids, stop_texts)
    assert ended > 0
    model = oracle.load(checkpoint("moe"))
    batch = Batch(tuple(Sequence.of(x, y.tokens) for x, y in zip(prompts, completions, strict=True)))
    sampled = np.concatenate([each.logprobs for each in completions])
    np.testing.assert_allclose(sampled, oracle.scores(model, batch)[0].detach(), atol=1e-4)
    for sequence, completion in zip(batch.sequences, completions, strict=True):
        np.testing.assert_array_equal(np.sort(completion.routes), oracle.choices(model, sequence.tokens[:-1]))


@pytest.mark.parametrize("name", ["gpt-oss", "hybrid", pytest.param("deepseek", marks=pytest.mark.slow)])
def test_windows_latents_and_recurrent_states_survive_preemption(checkpoint, name):
    (found,) = on_ranks(1, decoding.compare, checkpoint(name), "fp32", [160], [8])
    assert found.largest_batch == 8
    assert found.preemptions > 0
    assert max(gaps.max() for each in found.gaps.values() for gaps in each) < 1e-4
