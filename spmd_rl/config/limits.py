"""Bounds on what users' files may hold. They are far above real use, and turn a hang into a message."""

from pathlib import Path

import yaml

from spmd_rl.errors import UsageError

ROW_CHARACTERS = 16 * 2**20
NESTING = 64
RECIPE_BYTES = 256 * 2**10
RECIPE_VALUES = 10_000  # with every YAML alias written out
RECIPE_CHAIN = 32

ROW_TOO_LARGE = f"the row is larger than the limit of {ROW_CHARACTERS:,} characters"
TOO_DEEP = f"it is nested deeper than the limit of {NESTING} levels"


def bounded_yaml(path: Path) -> bytes:
    """The file's content, once it is known to be safe to load. Raises YAML's and the system's errors too."""
    with path.open("rb") as file:
        content = file.read(RECIPE_BYTES + 1)
    if len(content) > RECIPE_BYTES:
        raise UsageError(f"{path} is larger than a recipe's limit of {RECIPE_BYTES // 2**10} KiB")
    count, sizes = 0, dict[str | None, int]()
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, count))
            sizes[event.anchor] = RECIPE_VALUES  # for an alias within its own value
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(unclosed) > NESTING:
            raise UsageError(f"{path}: {TOO_DEEP}")
        if count > RECIPE_VALUES:
            raise UsageError(f"{path} has more than a recipe's limit of {RECIPE_VALUES:,} values")
    return content
