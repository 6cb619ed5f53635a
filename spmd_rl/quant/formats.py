"""The formats that values are rounded to, and the rules that give them to quantizers."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class Format:
    kind: str  # nvfp4, fp8 or int4; or, from a recipe, what it asks for that we lack
    block: int = 0  # the inputs that have a scale of their own


NVFP4, FP8, INT4 = Format("nvfp4", 16), Format("fp8"), Format("int4", 128)


@dataclass(frozen=True)
class Rule:
    """An entry of a ModelOpt recipe. Later ones override earlier ones."""

    pattern: str  # for a quantizer's name
    enable: bool
    format: Format | None = None  # None leaves it as it was

    def matches(self, quantizers: Iterable[str]) -> bool:
        return any(fnmatchcase(name, self.pattern) for name in quantizers)
