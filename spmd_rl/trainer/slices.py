"""Where the values of a flat buffer lie within whole tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from torch import Tensor


@dataclass(frozen=True)
class Box:
    """A block of a vector or a matrix, whose values lie in a flat buffer from `start` on, row after row.

    Between its rows and its columns, a matrix may have further dimensions of size 1.
    """

    name: str
    whole: tuple[int, ...]  # the tensor's shape
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    start: int

    @property
    def end(self) -> int:
        return self.start + prod(self.shape)

    def places(self, own: Tensor) -> Tensor:
        """From flat indices within the box to those within the whole tensor."""
        width, stride = prod(self.shape[1:]), prod(self.whole[1:])
        first = self.corner[0] * stride + sum(self.corner[1:])
        return first + own // width * stride + own % width

    def within(self, start: int, end: int) -> Iterator["Box"]:
        """The part that lies in this range of the buffer: the rest of a row, whole rows, and the start of a row."""
        at, end, width = max(start, self.start), min(end, self.end), prod(self.shape[1:])
        middle = max(len(self.shape) - 2, 0)
        while at < end:
            row, column = divmod(at - self.start, width)
            rows = 0 if column else (end - at) // width
            shape: tuple[int, ...] = (rows, width) if rows else (1, min(width - column, end - at))
            shifts, shape = ((row, *[0] * middle, column), (shape[0], *[1] * middle, shape[1]))
            corner = tuple(own + shift for own, shift in zip(self.corner, shifts, strict=False))
            part = replace(self, corner=corner, shape=shape[: len(self.shape)], start=at)
            yield part
            at = part.end
