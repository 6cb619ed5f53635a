"""spmd_rl.grpo for the benchmarks. It writes no final model, which would be up to 61 GiB of random weights.

With --long-tail first, completions have workload C's lengths, which are like reasoning's. Random weights hardly stop.
With --turns, each turn of an episode ends after a number of tokens that follows from its seed.
"""

import math
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from spmd_rl.batch import Completion, Request
from spmd_rl.data.prompts import Prompt
from spmd_rl.grpo import GRPO
from spmd_rl.rollout import agents, episodes
from spmd_rl.rollout.collect import Rollouts
from spmd_rl.run import loop

MEDIAN, SHORTEST = 700, 16
BETWEEN_GROUPS, WITHIN_A_GROUP = 0.7, 0.5  # standard deviations of the length's logarithm

equally_long, playing = Rollouts.requests, episodes.until_failure


def long_tailed(rollouts: Rollouts, prompts: list[Prompt], size: int, stream: tuple[int, int]) -> list[Request]:
    """Log-normal lengths, cut at the limit, from a generator seeded with the step's number."""
    draw = random.Random(stream[0]).gauss
    difficulty = [draw(0, BETWEEN_GROUPS) for _ in prompts]
    requests = []
    for index, request in enumerate(equally_long(rollouts, prompts, size, stream)):
        length = round(MEDIAN * math.exp(difficulty[index // size] + draw(0, WITHIN_A_GROUP)))
        requests.append(replace(request, max_new_tokens=min(max(length, SHORTEST), request.max_new_tokens)))
    return requests


def in_turns(serve: episodes.Serve, *others: Any) -> Any:
    def cut(requests: list[Request] | None) -> list[Request] | None:
        return requests and [replace(x, max_new_tokens=min(64 + x.seed % 257, x.max_new_tokens)) for x in requests]

    def served(feed: Callable[[bool], list[Request] | None]) -> Iterator[tuple[int, Completion]]:
        return ((at, replace(turn, truncated=False)) for at, turn in serve(lambda may_wait: cut(feed(may_wait))))

    return playing(served, *others)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--long-tail"]:
        Rollouts.requests, sys.argv[1:] = long_tailed, sys.argv[2:]
    if sys.argv[1:2] == ["--turns"]:
        agents.until_failure = episodes.until_failure = in_turns
        sys.argv[1:] = [flag for flag in sys.argv[2:] if flag != "--rollout.ignore-eos"]
    loop.save_final_model = lambda *_, **__: None
    GRPO.main()
