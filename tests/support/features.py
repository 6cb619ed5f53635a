"""The table of features, the pairs of them that are refused, and a seeded set of runs that covers all other pairs.

A new feature adds its line to `FEATURES`, and its flags to `options_of` in combined_runs.py.
"""

import itertools
import random

DENSE = ("llama", "mistral-window", "qwen2", "qwen3", "gemma3", "qwen3.5")
WITH_EXPERTS = ("moe", "glm", "gpt-oss", "hybrid", "deepseek", "glm-flash", "gemma4-moe")
SUPERVISED = ("sft", "dpo", "reward_model")
WITH_A_TOWER = {  # in a case with pictures, a family's place is taken by the model that is built around it
    "llama": "smolvlm",
    "qwen2": "qwen2.5-vl",
    "qwen3": "qwen3-vl",
    "moe": "qwen3-vl-moe",
    "qwen3.5": "qwen3.5",
    "gemma3": "gemma3",
    "gemma4-moe": "gemma4-moe",
}

FEATURES = {  # a feature's first value is the plain one
    "algorithm": ("grpo", "ppo", "distill", "own step", *SUPERVISED),
    "advantage": (False, "maxrl", "gdpo"),
    "objective": (False, "sapo", "dppo"),
    "off-policy mask": (False, True),
    "critic adapter": (False, True),
    "teacher": (False, "hint", "by source"),
    "own loss": (False, True),
    "own model": (False, "frozen", "trained"),
    "family": (*DENSE, *WITH_EXPERTS),
    "pictures": (False, True, "trained tower"),
    "lora": (False, True),
    "lag": (False, True),
    "tools": (False, True),
    "environment": (False, True),
    "agent": (False, True, "schema"),
    "on error": (False, "fail"),
    "reward model": (False, True),
    "mixture": (False, True),
    "hooks": (False, True),
    "layout": ("one rank", "dp", "tp", "pp", "cp", "ep"),
    "resume": (False, True),
}
EPISODES = {"tools": "--env.tools", "environment": "--env.name", "agent": "--env.agent"}
NEED_SAMPLES = {"lag": "--rollout.max-lag", "reward model": "--reward.model", **EPISODES}
OF_THE_POLICY_LOSS = {
    ("objective", "sapo"): "--loss.objective",
    ("objective", "dppo"): "--loss.objective",
    ("off-policy mask", True): "--loss.off-policy-threshold",
}
OF_SOME_ALGORITHMS = {  # a setting's flag, and the algorithms that have it
    **{setting: (flag, ["grpo", "ppo"]) for setting, flag in OF_THE_POLICY_LOSS.items()},
    ("advantage", "maxrl"): ("--advantage.scale", ["grpo"]),
    ("advantage", "gdpo"): ("--advantage.per-reward", ["grpo"]),
    ("critic adapter", True): ("--critic.lora-rank", ["ppo"]),
    ("teacher", "hint"): ("--teacher.hint", ["distill"]),
    ("teacher", "by source"): ("--teacher.by-source", ["distill"]),
}


def pair(first, second):
    return frozenset([first, second])


def refusals():
    """For each pair that cannot go together, the flags that its error must name."""
    found = {}
    for algorithm, feature in itertools.product(SUPERVISED, NEED_SAMPLES):
        found[pair(("algorithm", algorithm), (feature, True))] = [NEED_SAMPLES[feature]]
    for first, second in itertools.combinations(EPISODES, 2):
        found[pair((first, True), (second, True))] = [NEED_SAMPLES[first], NEED_SAMPLES[second]]
    for algorithm, (setting, (flag, algorithms)) in itertools.product(
        FEATURES["algorithm"], OF_SOME_ALGORITHMS.items()
    ):
        if algorithm not in algorithms:
            found[pair(("algorithm", algorithm), setting)] = [flag]
    for first, second in itertools.combinations(OF_SOME_ALGORITHMS, 2):  # `plain_case` takes the first's algorithm
        flag, algorithms = OF_SOME_ALGORITHMS[second]
        if set(algorithms).isdisjoint(OF_SOME_ALGORITHMS[first][1]):
            found[pair(first, second)] = [flag]
    for setting, flag in OF_THE_POLICY_LOSS.items():
        found[pair(("own loss", True), setting)] = [flag]
    for feature, flag in EPISODES.items():
        found[pair(("teacher", "hint"), (feature, True))] = ["--teacher.hint", flag]
    found[pair(("advantage", "maxrl"), ("reward model", True))] = ["--advantage.scale", "--reward.model"]
    for family in DENSE:
        found[pair(("family", family), ("layout", "ep"))] = ["--parallel.ep"]
    for family in ("qwen3.5", "hybrid"):
        found[pair(("family", family), ("layout", "cp"))] = ["--parallel.cp"]
    for family in sorted({*DENSE, *WITH_EXPERTS} - WITH_A_TOWER.keys()):
        found[pair(("family", family), ("pictures", True))] = ["`image_url`"]
        found[pair(("family", family), ("pictures", "trained tower"))] = ["`image_url`"]
    found[pair(("pictures", "trained tower"), ("lora", True))] = ["--model.train-vision", "--lora.rank"]
    for algorithm in SUPERVISED:
        found[pair(("algorithm", algorithm), ("on error", "fail"))] = ["--env.on-error"]
    for settings, flags in list(found.items()):
        if ("agent", True) in settings:
            found[settings - {("agent", True)} | {("agent", "schema")}] = flags
    return found


REFUSED = refusals()
# `Distill` has no `loss` to override.
UNWRITABLE = {
    pair(setting, ("own loss", True))
    for setting in [("algorithm", "distill"), ("teacher", "hint"), ("teacher", "by source")]
}


def pairs_of(case):
    return {frozenset(each) for each in itertools.combinations(case.items(), 2)}


def all_pairs():
    settings = [(name, value) for name, values in FEATURES.items() for value in values]
    return {pair(first, second) for first, second in itertools.combinations(settings, 2) if first[0] != second[0]}


def plain_case(settings):
    case = {name: values[0] for name, values in FEATURES.items()}
    for setting, (_, algorithms) in reversed(OF_SOME_ALGORITHMS.items()):
        if setting in settings:
            case["algorithm"] = algorithms[0]
    return case | dict(settings)


def covering_cases(seed=0):
    """Greedy: each case begins with a pair that is still missing, and is the best of some random completions."""
    rng = random.Random(seed)
    impossible = REFUSED.keys() | UNWRITABLE
    missing = all_pairs() - impossible

    def complete(start):
        case = dict(start)
        for name in ["algorithm", *rng.sample(list(FEATURES), len(FEATURES))]:  # it rules out the most
            if name in case:
                continue
            added = {value: {pair((name, value), each) for each in case.items()} for value in FEATURES[name]}
            possible = [value for value in FEATURES[name] if not added[value] & impossible]
            if not possible:
                return {}
            case[name] = max(rng.sample(possible, len(possible)), key=lambda value: len(added[value] & missing))
        return {name: case[name] for name in FEATURES}

    cases = []
    while missing:
        # Pairs of the features with the most values decide how many cases it takes, so they come first.
        in_order = sorted((sorted(each, key=str) for each in missing), key=str)
        start = max(rng.sample(in_order, len(in_order)), key=breadth)
        best = max((complete(start) for _ in range(20)), key=lambda case: len(pairs_of(case) & missing))
        cases.append(best)
        missing -= pairs_of(best)
    return cases


def breadth(settings):
    (first, _), (second, _) = settings
    return len(FEATURES[first]) * len(FEATURES[second])


def quick_cases(cases):
    """A few of them that have every value of every feature between them."""
    missing = {(name, value) for name, values in FEATURES.items() for value in values}
    chosen = []
    while missing:
        chosen.append(max(cases, key=lambda case: len(case.items() & missing)))
        missing -= chosen[-1].items()
    return chosen


def name_of(settings):
    words = [name if value is True else value for name, value in settings if value is not False]
    return "+".join(words).replace(" ", "_")
