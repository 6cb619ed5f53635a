"""spmd_rl.grpo for the benchmarks. It writes no final model, which would be up to 61 GiB of random weights.

With --long-tail, completions have workload C's lengths, which are like reasoning's. Random weights hardly stop.
With --short-first, the first step, which is not timed, samples only a few tokens.
With --turns, each turn of an episode ends after a number of tokens that follows from its seed.
They come before the program's flags, --short-first as the very first.
"""

import math
import random
import sys
from collections.abc import Callable
from dataclasses import replace

from spmd_rl.batch import Completion, Request
from spmd_rl.data.prompts import Prompt
from spmd_rl.grpo import GRPO
from spmd_rl.rollout.collect import Rollouts, SeedStream
from spmd_rl.rollout.episodes import EpisodeDriver
from spmd_rl.rollout.sample import Sample
from spmd_rl.run import loop

SHORT_FIRST_TOKENS = 64
MEDIAN = 700
SHORTEST = 16
BETWEEN_GROUPS = 0.7  # the standard deviation of the length's logarithm
WITHIN_A_GROUP = 0.5


def long_tail_lengths(step: int, groups: int, size: int) -> list[list[int]]:
    """Return log-normal lengths for the samples of each group, from a generator seeded with the step's number."""
    rng = random.Random(step)
    difficulties = [rng.gauss(0, BETWEEN_GROUPS) for _ in range(groups)]
    lengths = []
    for difficulty in difficulties:
        drawn = [round(MEDIAN * math.exp(difficulty + rng.gauss(0, WITHIN_A_GROUP))) for _ in range(size)]
        lengths.append([max(length, SHORTEST) for length in drawn])
    return lengths


def short_first_lengths(step: int, groups: int, size: int) -> list[list[int]]:
    """Return short lengths in the first step, and none later. The second step may then have kernels left to compile."""
    if step == 1:
        return [[SHORT_FIRST_TOKENS] * size] * groups
    return []


def limit_lengths(find_lengths: Callable[[int, int, int], list[list[int]]]) -> None:
    """End each sample at the length that `find_lengths` gives it, unless its own limit is lower."""
    start_unchanged = Rollouts.start_samples

    def start_samples(
        rollouts: Rollouts, prompts: dict[int, Prompt], size: int, stream: SeedStream
    ) -> dict[int, list[Sample]]:
        groups = start_unchanged(rollouts, prompts, size, stream)
        for index, lengths in enumerate(find_lengths(stream.step, max(prompts, default=-1) + 1, size)):
            for sample, length in zip(groups.get(index, []), lengths, strict=False):
                sample.max_new_tokens = min(length, sample.max_new_tokens)
        return groups

    Rollouts.start_samples = start_samples


def use_short_turns() -> None:
    """End each turn of an episode after 64 to 320 tokens, as if the model had ended it."""
    generate = EpisodeDriver.generate

    async def generate_short(driver: EpisodeDriver, request: Request) -> Completion:
        length = min(64 + request.seed % 257, request.max_new_tokens)
        completion = await generate(driver, replace(request, max_new_tokens=length))
        return replace(completion, truncated=False)

    EpisodeDriver.generate = generate_short


if __name__ == "__main__":
    if sys.argv[1:2] == ["--short-first"]:
        limit_lengths(short_first_lengths)
        del sys.argv[1]
    if sys.argv[1:2] == ["--long-tail"]:
        limit_lengths(long_tail_lengths)
        del sys.argv[1]
    if sys.argv[1:2] == ["--turns"]:
        use_short_turns()
        sys.argv[1:] = [flag for flag in sys.argv[2:] if flag != "--rollout.ignore-eos"]
    loop.save_final_model = lambda *_, **__: None
    GRPO.main()
