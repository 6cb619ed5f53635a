"""The ranges of numeric options."""

import math
import operator
from collections.abc import Iterator
from dataclasses import field, fields, is_dataclass
from typing import Any

_COMPARISONS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


def bounded(default: Any, **bounds: float) -> Any:
    """A numeric option. The keywords are those of `_COMPARISONS`."""
    return field(default=default, metadata=bounds)


def out_of_bounds(section: Any, prefix: str) -> Iterator[str]:
    for option in fields(section):
        value, flag = getattr(section, option.name), prefix + option.name.replace("_", "-")
        if is_dataclass(value):
            yield from out_of_bounds(value, flag + ".")
        elif any(
            isinstance(x, float) and not math.isfinite(x) for x in (value if isinstance(value, tuple) else [value])
        ):
            yield f"{flag} must be finite, not {value}"
        elif value is not None:
            for kind, bound in option.metadata.items():
                if not _COMPARISONS[kind](value, bound):
                    yield f"{flag} must be {kind.replace('_', ' ')} {bound}, not {value}"
