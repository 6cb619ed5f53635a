"""The benchmarks' rewards."""

import random
from difflib import SequenceMatcher


def even_tokens(completion_ids: list[list[int]], **_: object) -> list[float]:
    """The share of even token ids. Noise keeps every advantage from being exactly 0, so no sample is skipped."""
    return [sum(i % 2 == 0 for i in ids) / len(ids) + 1e-3 * random.Random(str(ids)).random() for ids in completion_ids]


def copied(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    """The share of the two texts' words that match in order."""
    pairs = zip(completions, answer, strict=True)
    return [SequenceMatcher(None, turns[-1]["content"].split(), x.split(), False).ratio() for turns, x in pairs]
