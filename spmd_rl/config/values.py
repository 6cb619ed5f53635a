"""The values that an option takes. pydantic converts and checks them, and its refusals are put into our words."""

from collections.abc import Iterator
from dataclasses import field, fields, is_dataclass
from typing import Annotated, Any

import pydantic

_KINDS = {"int": "a whole number", "float": "a number", "bool": "true or false", "string": "text"}
_BOUNDS = {
    "greater_than_equal": "at least {ge}",
    "greater_than": "above {gt}",
    "less_than_equal": "at most {le}",
    "less_than": "below {lt}",
    "finite_number": "finite",
}


def bounded(default: Any, kw_only: bool = False, **bounds: float) -> Any:
    """A numeric option. The keywords are pydantic's `ge`, `gt`, `le` and `lt`."""
    return field(default=default, kw_only=kw_only, metadata=bounds)


def converted(value: Any, kind: Any) -> Any:
    """Raises ValueError with what it must be."""
    try:
        return pydantic.TypeAdapter(kind).validate_python(value, strict=True)
    except pydantic.ValidationError as refusal:
        error = refusal.errors()[0]
        choices = error.get("ctx", {}).get("expected", "").replace("'", "").replace(" or ", ", ")
        wanted = f"one of {choices}" if choices else _KINDS.get(error["type"].partition("_")[0], f"a {kind}")
        raise ValueError(f"must be {wanted}, not {value!r}") from None


def out_of_bounds(section: Any, prefix: str) -> Iterator[str]:
    for option in fields(section):
        value, flag = getattr(section, option.name), prefix + option.name.replace("_", "-")
        if is_dataclass(value):
            yield from out_of_bounds(value, flag + ".")
        for number in (x for x in (value if isinstance(value, tuple) else [value]) if isinstance(x, int | float)):
            limits = pydantic.Field(allow_inf_nan=False, **option.metadata)
            try:
                pydantic.TypeAdapter(Annotated[float, limits]).validate_python(number)
            except pydantic.ValidationError as refusal:
                wanted = _BOUNDS.get(refusal.errors()[0]["type"], "finite")
                yield f"{flag} must be {wanted.format(**option.metadata)}, not {value}"
