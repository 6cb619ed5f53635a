"""How a program's options are written in Python."""

import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, Self

from spmd_rl.config.peers import refuse_peers
from spmd_rl.config.recipe import apply_recipe, keys_of, laid_over


class Options:
    """A base for dataclasses. A section may be a mapping of what differs from its defaults, as in a recipe."""

    def __new__(cls, *_: Any, **given: Any) -> Self:
        if unknown := [name for name in given if name not in cls.__dataclass_fields__]:  # type: ignore[attr-defined]
            refuse_peers(unknown, set(keys_of(cls)), as_flags=False)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for option in fields(self):  # type: ignore[arg-type]
            value = getattr(self, option.name)
            if isinstance(value, Mapping) and is_dataclass(option.default):
                object.__setattr__(self, option.name, laid_over(option.default, value, f"{option.name}."))
            elif isinstance(value, os.PathLike):
                object.__setattr__(self, option.name, os.fspath(value))

    @classmethod
    def from_recipe(cls, name_or_file: str | os.PathLike[str], **changes: Any) -> Self:
        return laid_over(apply_recipe(cls(), os.fspath(name_or_file)), changes)
