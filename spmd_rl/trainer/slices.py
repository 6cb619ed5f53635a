"""Where the values of a flat buffer lie within full tensors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import prod

from torch import Tensor


@dataclass(frozen=True)
class Box:
    """A block of a vector or a matrix, whose values lie in a flat buffer from `start` on, row after row.

    Between its rows and its columns, a matrix may have further dimensions of size 1.
    """

    name: str  # the tensor's
    tensor_shape: tuple[int, ...]
    corner: tuple[int, ...]  # the index of the block's first value in the tensor
    shape: tuple[int, ...]
    start: int

    @property
    def end(self) -> int:
        return self.start + prod(self.shape)

    def places(self, indices: Tensor) -> Tensor:
        """Convert flat indices within the box to flat indices within the full tensor."""
        width = prod(self.shape[1:])
        tensor_width = prod(self.tensor_shape[1:])
        first = self.corner[0] * tensor_width + sum(self.corner[1:])
        return first + indices // width * tensor_width + indices % width

    def within(self, start: int, end: int) -> Iterator["Box"]:
        """Yield the part in this range of the buffer: the rest of a row, full rows, and the start of a row."""
        start = max(start, self.start)
        end = min(end, self.end)
        width = prod(self.shape[1:])
        while start < end:
            row, column = divmod(start - self.start, width)
            full_rows = (end - start) // width
            if column == 0 and full_rows:
                part = self._block(row, column, full_rows, width, start)
            else:
                part = self._block(row, column, 1, min(width - column, end - start), start)
            yield part
            start = part.end

    def _block(self, row: int, column: int, rows: int, columns: int, start: int) -> "Box":
        """Return the block of `rows` x `columns` values that begins at this row and column of the box."""
        corner = list(self.corner)
        shape = list(self.shape)
        corner[0] += row
        shape[0] = rows
        if len(shape) > 1:
            corner[-1] += column
            shape[-1] = columns
        return replace(self, corner=tuple(corner), shape=tuple(shape), start=start)


@dataclass(frozen=True)
class Record:
    """A block that a checkpoint stores in one piece. In the buffer it is `runs` equal parts, `stride` values apart.

    Megatron interleaves the heads of queries, keys and values. With a record for each head, a checkpoint would have
    ten times as many records, and each costs the run a few milliseconds of Python.
    """

    box: Box  # its `start` is that of the first run
    runs: int = 1
    stride: int = 0

    @property
    def run_length(self) -> int:
        return prod(self.box.shape) // self.runs

    @property
    def end(self) -> int:
        """The place in the buffer after the last run."""
        return self.box.start + (self.runs - 1) * self.stride + self.run_length

    def runs_in(self, span: Tensor) -> Tensor:
        """Return a view [runs, run_length] of `span`, which is the buffer from the record's start to its end."""
        return span.as_strided((self.runs, self.run_length), (self.stride or self.run_length, 1))

    def extended_by(self, box: Box) -> "Record | None":
        """Return the record with `box`, which has the tensor's next rows, as one more run. None if it cannot be one."""
        stride = self.stride or box.start - self.box.start
        is_like_a_run = box.shape[1:] == self.box.shape[1:] and prod(box.shape) == self.run_length
        if not is_like_a_run or box.start != self.box.start + self.runs * stride:
            return None
        shape = (self.box.shape[0] + box.shape[0], *box.shape[1:])
        return Record(replace(self.box, shape=shape), self.runs + 1, stride)


def join_boxes(boxes: Iterable[Box]) -> list[Record]:
    """Cover the boxes, which come in the buffer's order, with few records."""
    records: list[Record] = []
    ending_at: dict[tuple[str, tuple[int, ...]], int] = {}  # a record's number, by the corner that would continue it
    for box in boxes:
        number = ending_at.pop((box.name, box.corner), None)
        extended = None if number is None else records[number].extended_by(box)
        if number is None or extended is None:
            number = len(records)
            records.append(Record(box))
        else:
            records[number] = extended
        ending_at[box.name, (box.corner[0] + box.shape[0], *box.corner[1:])] = number
    return records
