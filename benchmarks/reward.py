"""The benchmark's reward."""

import random


def even_tokens(completion_ids: list[list[int]], **_: object) -> list[float]:
    """The share of even token ids. Noise keeps every advantage from being exactly 0, so no sample is skipped."""
    return [sum(i % 2 == 0 for i in ids) / len(ids) + 1e-3 * random.Random(str(ids)).random() for ids in completion_ids]
