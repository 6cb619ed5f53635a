"""spmd_rl.grpo with completion lengths drawn evenly from 32 to the longest. Random weights hardly ever stop."""

import random
import sys
from dataclasses import replace
from typing import Any

from spmd_rl import cli, grpo
from spmd_rl.batch import Request
from spmd_rl.rollout import Rollouts

equally_long = Rollouts.requests


def spread(*args: Any) -> list[Request]:
    return [replace(r, max_new_tokens=random.Random(r.seed).randint(32, r.max_new_tokens)) for r in equally_long(*args)]


if __name__ == "__main__":
    Rollouts.requests = spread
    cli.run(lambda: grpo.train(grpo.options(sys.argv[1:])))
