"""Calls a reward function that was written for verl, one sample at a time or as a batch."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from spmd_rl.data.fields import ANSWERS
from spmd_rl.system.user_code import called_with, finished

_PER_SAMPLE = ("data_source", "solution_str", "ground_truth", "extra_info")
SUPPLIED = (*_PER_SAMPLE, *(f"{name}s" for name in _PER_SAMPLE))


def is_verls(parameters: Iterable[str]) -> bool:
    return not {"solution_str", "solution_strs"}.isdisjoint(parameters)


def outcomes(
    function: Callable[..., Any], columns: Mapping[str, Any], texts: list[str], turns: list[int], more: dict[str, Any]
) -> Any:
    """What it returns for each text: a number, or a dict with a `score`. `more` are further keywords."""
    source, gold, extra = columns.get("data_source") or "", _ground_truth(columns), columns.get("extra_info") or {}
    samples = [
        (source, text, gold, {**extra, "num_turns": count, "rollout_reward_scores": {}})
        for text, count in zip(texts, turns, strict=True)
    ]
    if "solution_strs" in inspect.signature(function).parameters:
        lists = {f"{name}s": list(values) for name, *values in zip(_PER_SAMPLE, *samples, strict=True)}
        return finished(called_with(function, lists | more))
    return [finished(called_with(function, dict(zip(_PER_SAMPLE, each, strict=True)) | more)) for each in samples]


def _ground_truth(columns: Mapping[str, Any]) -> Any:
    """In a row of another layout it is the answer, and of a worked solution the part that verl's scripts keep."""
    if isinstance(nested := columns.get("reward_model"), dict):
        return nested.get("ground_truth")
    gold = next((value for name in ANSWERS if (value := columns.get(name)) not in (None, "")), None)
    return gold.rpartition("#### ")[2].strip().replace(",", "") if isinstance(gold, str) and "#### " in gold else gold
