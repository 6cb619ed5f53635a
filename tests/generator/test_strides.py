"""Several decode steps for one pass of the scheduler. A CPU has no graphs, so here the model is called again."""

import gc
import weakref

import numpy as np
import pytest
import torch

from spmd_rl.batch import Batch, Request, Sampling, Sequence
from spmd_rl.config import ModelConfig, ParallelConfig
from spmd_rl.errors import RunError
from spmd_rl.model.families import find_model
from spmd_rl.system.distributed import join

from support import oracle, tiny
from support.decoding import calling_again
from support.ranks import on_ranks
from support.runs import new_generator
from support.training import new_trainer

PROMPTS = [[1, *range(59 - length, 59)] for length in (0, 14, 15, 16, 30, 30, 45, 7)]
LIMITS, STOPS = [1, 2, 37, 40, 9, 33, 40, 26], [tiny.EOS, 9]


def sample_both_ways(folder, tp, kv_cache_bytes):
    from spmd_rl.generator import strides

    def samples():
        requests = [Request(np.array(x), LIMITS[at], at, wants_routes=True) for at, x in enumerate(PROMPTS)]
        return [each for _, each in sorted(generator.generate(requests, Sampling(1.3, 0.95)), key=lambda x: x[0])]

    with join(ParallelConfig(tp)) as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh), mesh, STOPS, kv_cache_bytes=kv_cache_bytes)
        single, scheduler, passes = samples(), generator.scheduler, []
        model, schedule = find_model(ModelConfig(str(folder))), scheduler.schedule
        strides.apply(scheduler, generator.runner, calling_again(generator.module), model, kv_cache_bytes)

        def noting(*args):
            scheduled = schedule(*args)
            passes.append((scheduler.stride, len(scheduled.preempted_req_ids)))
            return scheduled

        scheduler.schedule = noting
        return single, samples(), *zip(*passes, strict=True)


@pytest.mark.parametrize(
    ("name", "tp", "kv_cache_bytes"),
    [
        ("llama", 1, 12 * 16 * 1024),
        ("gemma3", 2, 2**22),
        ("hybrid", 1, 2**22),
        ("qwen3.5", 1, 2**22),
        pytest.param("glm-flash", 1, 2**22, marks=pytest.mark.slow),
    ],
)
def test_strides_give_the_samples_of_single_steps(checkpoint, name, tp, kv_cache_bytes):
    single, strided, lengths, preempted = on_ranks(tp, sample_both_ways, checkpoint(name), tp, kv_cache_bytes)[0]
    assert max(lengths) == 8
    assert any(preempted) == (name == "llama")
    assert {each.truncated for each in single} == {True, False}
    for before, after in zip(single, strided, strict=True):
        assert (after.tokens.tolist(), after.truncated) == (before.tokens.tolist(), before.truncated)
        assert (after.routes is not None) == (name in ("hybrid", "glm-flash"))
        np.testing.assert_array_equal(after.routes, before.routes)
    batch = Batch(tuple(map(Sequence.of, PROMPTS, (each.tokens for each in strided))), Sampling(1.3, 0.95))
    wanted = oracle.scores(oracle.load(checkpoint(name)), batch)[0].detach()
    np.testing.assert_allclose(np.concatenate([each.logprobs for each in strided]), wanted, atol=1e-4)


def strides_of_staggered_limits(folder):
    from spmd_rl.generator import strides

    with join() as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh), mesh, [])
        scheduler = generator.scheduler
        schedule = scheduler.schedule
        model = find_model(ModelConfig(str(folder)))
        strides.apply(scheduler, generator.runner, calling_again(generator.module), model, 2**22)
        lengths = []

        def noting(*args):
            scheduled = schedule(*args)
            if scheduled.num_scheduled_tokens:
                lengths.append(scheduler.stride)
            return scheduled

        scheduler.schedule = noting
        requests = [Request(np.array([1, 5 + at]), 14 + at, at) for at in range(8)]
        return lengths, {at: len(each.tokens) for at, each in generator.generate(requests, Sampling())}


def test_a_request_that_reaches_its_limit_shortens_no_stride_unless_it_is_the_last(checkpoint):
    ((strides, lengths),) = on_ranks(1, strides_of_staggered_limits, checkpoint("llama"))
    assert strides == [1, 8, 8, 4]
    assert lengths == {at: 14 + at for at in range(8)}


def sample_with_shared_experts(folder):
    """The first engine has a prompt that comes late, and the second is idle for most of the time."""
    from spmd_rl.generator import strides

    with join(ParallelConfig(ep=2)) as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh), mesh, [], samples=2)
        scheduler = generator.scheduler
        model = find_model(ModelConfig(str(folder)))
        strides.apply(scheduler, generator.runner, calling_again(generator.module), model, 2**22)
        agree = scheduler.agree_on_stride
        agreed = []
        scheduler.agree_on_stride = lambda stride: agreed.append(agree(stride)) or agreed[-1]
        limits = [{1: 30, 2: 5, 3: 21}, {4: 12}][mesh.rank]
        requests = [Request(np.array(PROMPTS[at]), limit, at, wants_routes=True) for at, limit in limits.items()]
        done = dict(generator.generate(requests, Sampling()))
    return agreed, [(request, done[at]) for at, request in enumerate(requests)]


def test_engines_that_share_experts_take_the_same_strides(checkpoint):
    (agreed, first), (also_agreed, second) = on_ranks(2, sample_with_shared_experts, checkpoint("moe"))
    assert agreed == also_agreed
    assert agreed.count(8) >= 3
    model = oracle.load(checkpoint("moe"))
    for request, completion in first + second:
        assert len(completion.tokens) == request.max_new_tokens
        sequence = Sequence.of(request.prompt, completion.tokens)
        np.testing.assert_allclose(completion.logprobs, oracle.scores(model, Batch((sequence,)))[0].detach(), atol=1e-4)
        np.testing.assert_array_equal(np.sort(completion.routes), oracle.choices(model, sequence.tokens[:-1]))


def replay_without_graphs(folder):
    from spmd_rl.generator import strides

    with join() as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh), mesh)
        runner, model = generator.runner, find_model(ModelConfig(str(folder)))
        strides.apply(generator.scheduler, runner, again := strides.replaying(runner.cudagraph_manager), model, 2**22)
        with pytest.raises(RunError, match="2 sequences outside its graphs"):
            again(torch.zeros(2, 8))
        del again
        gc.disable()
        manager = weakref.ref(runner.cudagraph_manager)
        strides.remove(runner)
        runner.cudagraph_manager = None
        return manager() is None


def test_only_a_graphs_pass_is_repeated_and_the_graphs_can_be_freed(checkpoint):
    assert on_ranks(1, replay_without_graphs, checkpoint("llama")) == [True]
