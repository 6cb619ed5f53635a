"""The generator against the trainer, over many batch sizes and context lengths, in a cache that forces preemption."""

from dataclasses import dataclass

import numpy as np

from spmd_rl.batch import Batch, Request, Sampling, Sequence
from spmd_rl.config import ModelConfig, RolloutConfig
from spmd_rl.model.families import find_model
from spmd_rl.plan.layout import engine_layout
from spmd_rl.plan.windows import cached_windows
from spmd_rl.system.distributed import join

from support import runs
from support.training import new_trainer

NEW_TOKENS = 40


@dataclass
class Comparison:
    gaps: dict  # for each round, by its batch size and longest context: each sample's |logprob differences|
    contexts: set  # the lengths after which a token was sampled
    largest_batch: int
    preemptions: int
    ended_while_preempted: int


class Watch:
    """Counts what the scheduler does."""

    def __init__(self, scheduler):
        self.largest_batch = 0
        self.preemptions = 0
        self.ended_while_preempted = 0
        schedule = scheduler.schedule
        before_freeing = scheduler.before_freeing

        def watch_pass(*args):
            scheduled = schedule(*args)
            self.largest_batch = max(self.largest_batch, len(scheduled.num_scheduled_tokens))
            self.preemptions += len(scheduled.preempted_req_ids)
            return scheduled

        def watch_end(request):
            self.ended_while_preempted += request.num_computed_tokens == 0
            before_freeing(request)

        scheduler.schedule = watch_pass
        scheduler.before_freeing = watch_end


def calling_again(module):
    """As in a graph, the pass keeps its arguments and its attention's metadata, and only their contents change."""
    from vllm.forward_context import get_forward_context, override_forward_context

    last = {}
    module.register_forward_pre_hook(
        lambda _, __, given: last.update(given=given, context=get_forward_context()), with_kwargs=True
    )

    def again(_):
        with override_forward_context(last["context"]):
            return module(**last["given"])

    return again


def lengths_up_to(context, count, rng):
    """Prompt and completion lengths, short and long in no order. One pair fills the context, and one prompt is 1."""
    longest = context - NEW_TOKENS
    pairs = [(longest, NEW_TOKENS), (1, NEW_TOKENS)]
    for length in np.geomspace(longest, 2, count)[1:-1]:
        pairs.append((int(length), rng.integers(10, NEW_TOKENS)))
    return rng.permutation(pairs[:count]).tolist()


def requests_of(lengths, wants_routes, rng):
    """Every eighth begins with the prompt of the one before it, so that the two share blocks."""
    requests = []
    for at, (prompt_tokens, new_tokens) in enumerate(lengths):
        prompt = rng.integers(5, 61, prompt_tokens)
        if at % 8 == 3:
            shared = requests[-1].prompt[:prompt_tokens]
            prompt[: len(shared)] = shared
        requests.append(Request(prompt, new_tokens, rng.integers(2**31).item(), wants_routes))
    return requests


def compare(folder, dtype, contexts, batch_sizes):
    """An MoE's trainer replays the generator's routes, so those are checked too, and rounding flips no expert."""
    model = find_model(ModelConfig(str(folder), dtype=dtype))
    longest = max(contexts)
    most = max(batch_sizes)
    rng = np.random.default_rng(0)
    with join() as mesh:
        trainer = new_trainer(folder, mesh, dtype=dtype, replays=model.experts > 0, micro_batch_tokens=2 * longest)
        token_bytes, sequence_bytes = engine_layout(model, mesh.parallel, RolloutConfig(), 1).cache_bytes(model)
        share = longest // 6  # the cache's tokens for each sequence: about the mean prompt
        windows = cached_windows(model, longest)
        room = (most + 1) * (sequence_bytes + int(windows.count(share, windows.tokens)) * token_bytes)
        generator = runs.new_generator(
            folder, trainer, mesh, kv_cache_bytes=room, samples=most, dtype=dtype, longest=longest
        )
        watch = Watch(generator.scheduler)
        rounds = {(size, context): lengths_up_to(context, size, rng) for size in batch_sizes for context in contexts}
        rounds[most, "short"] = [(1 + at % 4, NEW_TOKENS) for at in range(most)]
        # These all find room at first, and then outgrow the cache.
        block = min(group.block_size for group in generator.scheduler.kv_cache_config.kv_cache_groups)
        growth = 2 * block + 80 + share // 8  # with the room that shared prompts leave free
        if windows.window_share:  # only the other layers go on growing
            growth *= 1.4
        growth = min(int(growth), longest - share - 16)
        rounds[most, "growing"] = [(share - at % 8, growth + at % 16) for at in range(most)]

        gaps = {}
        seen = set()
        for name, lengths in rounds.items():
            requests = requests_of(lengths, model.experts > 0, rng)
            prompts = [request.prompt for request in requests]
            done = dict(generator.generate(requests, Sampling()))
            completions = [done[at] for at in range(len(prompts))]
            batch = Batch(tuple(Sequence.of(x, y.tokens) for x, y in zip(prompts, completions, strict=True)))
            if model.experts:
                for sequence, completion in zip(batch.sequences, completions, strict=True):
                    assert len(completion.routes) == len(sequence.tokens) - 1
                batch = batch.with_per_sequence(routes=np.fromiter((each.routes for each in completions), object))
            sampled = np.concatenate([each.logprobs for each in completions])
            gaps[name] = np.split(np.abs(sampled - trainer.logprobs(batch).cpu().numpy()), batch.offsets[1:-1])
            for sequence in batch.sequences:
                seen.update(np.flatnonzero(sequence.trained).tolist())
    return Comparison(gaps, seen, watch.largest_batch, watch.preemptions, watch.ended_while_preempted)
