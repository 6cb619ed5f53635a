"""A reward for a reply's form, which the recipe `open-r1-demo` names."""

import re
from typing import Any

_PART = r"(?:(?!</?think>|</?answer>).)*"


def think_then_answer(completions: list[Any]) -> list[float]:
    """1 for one `<think>` part and then one `<answer>` part, with nothing else."""
    texts = (each if isinstance(each, str) else each[-1]["content"] for each in completions)
    return [
        float(bool(re.fullmatch(rf"\s*<think>{_PART}</think>\s*<answer>{_PART}</answer>\s*", x, re.S))) for x in texts
    ]
