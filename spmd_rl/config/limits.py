"""Bounds on users' files and options. They are far above real use, and turn a hang into a message."""

from collections import Counter
from pathlib import Path

import yaml

from spmd_rl.errors import UsageError

ROW_CHARACTERS = 16 * 2**20
PICTURE_BYTES = 64 * 2**20  # of its file
PICTURE_PIXELS = 2**26
NESTING = 64
RECIPE_BYTES = 256 * 2**10
RECIPE_VALUES = 10_000  # with every YAML alias written out
RECIPE_CHARACTERS = 2**20  # with every YAML alias written out
RECIPE_CHAIN = 32  # recipes that extend one another
COLUMNS = 10_000
RANKS = 2**16
LORA_RANK = 4096
STEP_ROWS = 2**22  # the samples, rows or pairs of one step
ROUNDS = 1024  # of sampling, and of training, in one step
LEARNING_RATE = 100
NUMBER = 10**9  # the size of any number that has no limit of its own
TIMEOUT_SECONDS = 2_000_000  # the system's waits count milliseconds in 31 bits

ROW_TOO_LARGE = f"the row is larger than the limit of {ROW_CHARACTERS:,} characters"
TOO_DEEP = f"it is nested deeper than the limit of {NESTING} levels"


def bounded_yaml(path: Path) -> bytes:
    """Return the file's content, once it is known to be safe to load. Also raises `YAMLError` and `OSError`."""
    with path.open("rb") as file:
        content = file.read(RECIPE_BYTES + 1)
    if len(content) > RECIPE_BYTES:
        raise UsageError(f"{path} is larger than a recipe's limit of {RECIPE_BYTES // 2**10} KiB")

    # Sizes count `values` and `characters`, as if every alias were written out.
    total: Counter[str] = Counter()
    size_by_anchor: dict[str | None, Counter[str]] = {}
    open_collections: list[tuple[str | None, Counter[str]]] = []  # each one's anchor, and the total at its start
    for event in yaml.parse(content, yaml.SafeLoader):
        size = Counter(values=1)
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total.copy()))
            size_by_anchor[event.anchor] = Counter(values=RECIPE_VALUES)  # for an alias within its own value
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, total_at_start = open_collections.pop()
            size_by_anchor[anchor] = total - total_at_start
        elif isinstance(event, yaml.ScalarEvent):
            size = Counter(values=1, characters=len(event.value))
            size_by_anchor[event.anchor] = size
        elif isinstance(event, yaml.AliasEvent):
            size = size_by_anchor.get(event.anchor, size)
        total += size
        if len(open_collections) > NESTING:
            raise UsageError(f"{path}: {TOO_DEEP}")
        for unit, limit in {"values": RECIPE_VALUES, "characters": RECIPE_CHARACTERS}.items():
            if total[unit] > limit:
                raise UsageError(f"{path} has more than a recipe's limit of {limit:,} {unit}")
    return content
