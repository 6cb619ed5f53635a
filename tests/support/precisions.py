"""One more feature of the combinations: a precision, under which a run's results are no longer those of fp32.

Its cases are copies of the table's own, so that every other pair keeps a run with exact checks.
"""

from dataclasses import dataclass

from support import features

_ROUNDINGS = 8  # a tiny model's logprob may be off by so many of a format's rounding errors, in the mean


@dataclass(frozen=True)
class Precision:
    options: dict
    error: float  # the largest of one rounding, relative to a usual value
    rounds_trainer: bool
    rounds_generator: bool
    refused: tuple  # the settings that cannot go with it


PRECISIONS = {
    "fp16": Precision({"model.dtype": "fp16"}, 2**-11, True, True, (("family", "gemma3"), ("family", "deepseek"))),
    "fp8 products": Precision({"train.products": "fp8"}, 2**-4, True, False, (("lora", True),)),
    "int8 cache": Precision(
        {"rollout.kv-dtype": "int8"},
        2**-7,  # half a step of 127, where a head's largest value is twice a usual one
        False,
        True,
        (
            *(("family", each) for each in ("qwen3.5", "hybrid", "deepseek", "glm-flash", "gemma4-moe")),
            *(("algorithm", each) for each in features.SUPERVISED),
        ),
    ),
}
_EXACT = Precision({}, 0, False, False, ())


def of(case):
    return PRECISIONS.get(case.get("precision"), _EXACT)


def mismatch_bound(case):
    return 1.001 + _ROUNDINGS * of(case).error


def trainer_bound(case, exact=1e-4):
    """For a mean of the trainer's logprobs or values, against those of fp32."""
    return exact + _ROUNDINGS * of(case).error * of(case).rounds_trainer


def refused_cases():
    return [
        features.plain_case({setting}) | {"precision": name}
        for name, precision in PRECISIONS.items()
        for setting in precision.refused
    ]


def covering_cases(cases):
    """For each precision, a few of the cases that have between them every setting that can go with it."""
    chosen = []
    for name, precision in PRECISIONS.items():
        possible = [case for case in cases if case.items().isdisjoint(precision.refused)]
        missing = {setting for case in cases for setting in case.items()} - set(precision.refused)
        possible += [
            features.plain_case({setting}) for setting in sorted(missing, key=str) if _is_in_none(setting, possible)
        ]
        while missing:
            best = max(possible, key=lambda case: len(case.items() & missing))
            chosen.append(best | {"precision": name})
            missing -= best.items()
    return chosen


def _is_in_none(setting, cases):
    return not any(setting in case.items() for case in cases)
