"""The generator's choices of experts: recorded, counted against the trainer's, and followed."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from spmd_rl.batch import Batch, Request, Sampling, Sequence
from spmd_rl.config import ModelConfig, ParallelConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.families import find_model
from spmd_rl.system.distributed import join

from support import oracle, runs, tiny
from support.ranks import on_ranks
from support.training import actual, expected, mixed_batch, new_trainer


def sample_routes(folder, layout):
    """Prompts that are cached or prefilled in pieces, in a cache from which some samples have to give way."""
    from spmd_rl.plan.layout import PREFILL_TOKENS

    PREFILL_TOKENS["cpu"] = 48
    prompts = [np.random.default_rng(size).integers(5, 61, size) for size in (70, 70, 70, 1, 33, 33)]
    requests = [Request(prompt, 30, seed, seed != 1) for seed, prompt in enumerate(prompts)]
    with join(ParallelConfig(**layout)) as mesh:
        generator = runs.new_generator(folder, new_trainer(folder, mesh), mesh, [2], kv_cache_bytes=3 * 2**16)
        done = sorted(generator.generate(requests, Sampling()), key=lambda pair: pair[0])
        return [([*prompts[at], *each.tokens], each.routes) for at, each in done]


@pytest.mark.parametrize(("name", "ranks", "layout"), [("glm", 2, {"ep": 2}), ("qwen3.5-moe", 1, {})])
def test_the_generator_gives_hugging_faces_routes_for_prompts_too(checkpoint, name, ranks, layout):
    samples = on_ranks(ranks, sample_routes, checkpoint(name), layout)[-1]
    model = oracle.load(checkpoint(name))
    assert samples.pop(1)[1] is None
    for tokens, routes in samples:
        wanted = oracle.choices(model, tokens[:-1])
        np.testing.assert_array_equal(np.sort(routes[:, -wanted.shape[1] :]), wanted)


def forced_experts(tokens, layer):
    """Two different experts of eight, which follow from the token and its position."""
    first = (np.asarray(tokens) + np.arange(len(tokens)) + layer) % 8
    return np.stack([first, (first + 3) % 8], 1)


def train_with_routes(folder, layout, batch, replays):
    with join(ParallelConfig(**layout)) as mesh:
        trainer = new_trainer(folder, mesh, replays=replays, micro_batch_tokens=80, recompute=True)
        return actual(trainer, batch), trainer.routing()


def with_forced_routes(batch):
    routes = (np.stack([forced_experts(x.tokens[:-1], layer) for layer in (0, 1)], 1) for x in batch.sequences)
    return batch.with_per_sequence(routes=np.fromiter(routes, object))


@pytest.mark.parametrize(("ranks", "layout"), [(1, {}), (4, {"tp": 2, "cp": 2}), (4, {"pp": 2, "ep": 2})])
def test_a_forced_change_of_routing_is_followed_exactly(checkpoint, ranks, layout):
    model = oracle.load(checkpoint("moe"))
    batch = mixed_batch()
    seen = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, given: seen.append(given[0][0]))
    for number, layer in enumerate(model.model.layers):

        def choose(_, __, result, number=number):
            chosen = torch.from_numpy(forced_experts(seen[-1], number))
            return result[0], result[0].gather(1, chosen).softmax(1), chosen

        layer.mlp.gate.register_forward_hook(choose)
    logprobs, _, gradients = expected(model, batch)
    found, _ = on_ranks(ranks, train_with_routes, checkpoint("moe"), layout, with_forced_routes(batch), True)[0]
    torch.testing.assert_close(found[0], logprobs, atol=1e-4, rtol=0)
    oracle.assert_same_gradients(found[2], gradients)


def test_without_replay_the_differences_are_only_counted(checkpoint):
    batch = with_forced_routes(Batch((Sequence.of([1, 5], range(8, 50)),)))
    own = oracle.choices(oracle.load(checkpoint("moe")), batch.sequences[0].tokens[:-1])
    differing = (batch.per_sequence["routes"][0][..., None] != own[:, :, None]).all(3).mean()
    found, metrics = on_ranks(2, train_with_routes, checkpoint("moe"), {"tp": 2}, batch, False)[0]
    assert metrics == {"mismatch/routing": pytest.approx(differing)}
    torch.testing.assert_close(found[0], expected(checkpoint("moe"), replace(batch, per_sequence={}))[0])


def test_in_bf16_replay_lowers_a_runs_mismatch(checkpoint, tmp_path):
    found = []
    for flag in ("--model.no-router-replay", "--model.router-replay"):
        scratch = tmp_path / flag
        scratch.mkdir()
        more = "--model.dtype", "bf16", "--steps", 1, "--rollout.prompts-per-step", 6, "--rollout.max-new-tokens", 40
        on_ranks(1, runs.train, runs.flags(checkpoint("moe-bf16"), scratch, *more, flag))
        found += tiny.read_lines(scratch / "run" / "metrics.jsonl")
    print([(line["mismatch/routing"], line["mismatch/kl"]) for line in found])
    assert all(0 < line["mismatch/routing"] < 0.05 for line in found)
    assert found[1]["mismatch/kl"] < found[0]["mismatch/kl"] / 2


def test_replay_is_refused_without_experts(checkpoint):
    with pytest.raises(UsageError, match="router-replay needs a model with experts"):
        find_model(ModelConfig(str(checkpoint("llama")), router_replay=True))
