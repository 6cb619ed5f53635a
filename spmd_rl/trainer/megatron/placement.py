"""Where the values of a rank's parameters lie within Hugging Face's full tensors."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod

from torch import Tensor
from torch.nn import Parameter

from spmd_rl.model.names import Names
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.trainer.megatron.convert import Shard
from spmd_rl.trainer.megatron.optimizer import Slice
from spmd_rl.trainer.slices import Box, Record, join_boxes


@dataclass(frozen=True)
class _RowRun:
    """Consecutive rows of one stored tensor."""

    name: str
    tensor_rows: int
    first_row: int
    rows: int  # past `tensor_rows` they are the vocabulary's padding


@dataclass(frozen=True)
class StoredPart:
    """Consecutive values of one parameter, or of its state, and the records that hold them in a checkpoint."""

    kind: str  # the first part of the records' names
    values: Tensor  # flat. The records' places count from its start
    records: list[Record]

    def key_of(self, record: Record) -> str:
        return f"{self.kind}/{record.box.name}"

    def span_of(self, record: Record) -> Tensor:
        return self.values[record.box.start : record.end]


def locate_records(
    model: Pretrained, shards: Iterable[Shard], slices: Mapping[Parameter, Slice], kind: str
) -> Iterator[StoredPart]:
    """Yield a view of each shard's part of the `slices`. The vocabulary's padding is in no record."""
    for shard in shards:
        if shard.parameter not in slices:
            continue
        start = slices[shard.parameter].start
        values = slices[shard.parameter].values.detach()
        boxes = [box for whole in _boxes_of(model, shard) for box in whole.within(start, start + len(values))]
        if boxes:
            first = boxes[0].start
            records = join_boxes(replace(box, start=box.start - first) for box in boxes)
            yield StoredPart(kind, values[first - start : boxes[-1].end - start], records)


def _boxes_of(model: Pretrained, shard: Shard) -> Iterator[Box]:
    """Yield the boxes that the shard is made of, with the flattened parameter as their buffer."""
    shape = tuple(shard.of(shard.parameter).shape)
    rows, *columns = shape
    start = (shard.expert or 0) * prod(shape)
    rank, ranks = shard.place
    if shard.names.split == "columns":
        width = columns[0]
        yield Box(shard.names.stored[0], (rows, width * ranks), (0, width * rank), shape, start)
        return
    for run in _row_runs(model, shard.names, rows, rank, ranks):
        unpadded_rows = max(min(run.rows, run.tensor_rows - run.first_row), 0)
        corner = (run.first_row,) + (0,) * len(columns)
        yield Box(run.name, (run.tensor_rows, *columns), corner, (unpadded_rows, *columns), start)
        start += run.rows * prod(columns)


def _row_runs(model: Pretrained, names: Names, rows: int, rank: int, ranks: int) -> Iterator[_RowRun]:
    """Yield a rank's `rows` in their order. Each of its groups has a share of every section of every stored tensor."""
    sections = names.sections_for(rows * ranks)
    groups = names.groups or ranks
    for group in range(rank * groups // ranks, (rank + 1) * groups // ranks):
        for name, sizes in zip(names.stored, sections, strict=True):
            tensor_rows = sum(sizes)
            if name in model.tables:
                tensor_rows = model.config.vocab_size
            section_start = 0
            for size in sizes:
                yield _RowRun(name, tensor_rows, section_start + group * size // groups, size // groups)
                section_start += size
