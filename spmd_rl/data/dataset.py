"""What prompts and examples have in common: reading their sources once, and holding the result in little memory."""

import bisect
import functools
import hashlib
import itertools
import json
import operator
import pickle
import re
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from spmd_rl.batch import Ints
from spmd_rl.config import DataConfig
from spmd_rl.data.chat import as_list
from spmd_rl.data.fields import Fields
from spmd_rl.data.media import picture_columns
from spmd_rl.data.picture_files import SPOOL, file_if_only_opened
from spmd_rl.data.readers import Row, RowTuple, named_sources, read_rows
from spmd_rl.data.row_chunk import CODEC, Block, RowChunk
from spmd_rl.errors import UsageError
from spmd_rl.system import forks
from spmd_rl.system.terminal import say

_ROWS_IN_A_CHUNK = 256  # the stored fingerprints depend on this
_CHUNKS_WITHOUT_FORKS = 16
_BYTES_IN_MEMORY = 64 * 2**20


class Dataset[T]:
    """The kept rows of all sources, as prompts or as examples, and the counts of those that were dropped."""

    def __init__(
        self,
        config: DataConfig,
        validation: bool,
        process: Callable[[list[Row], RowChunk], None],
        reads_pictures: bool = False,
    ) -> None:
        """Read all rows. `process` keeps or drops each of a few, perhaps in a forked process.

        Raises `UsageError` for a source of which no row is kept.
        """
        sources = named_sources(config, validation)
        self.source = ", ".join(sources.values())  # for messages
        self.lengths = array("q")  # of the kept rows, in tokens
        self.picture_count = 0  # in the kept rows
        self.picture_tokens = array("q")  # of each kept row that has any
        self.has_pictures = False  # also if only users' code is given them
        self.dropped: Counter[str] = Counter()
        self.altered: Counter[str] = Counter()
        self.columns: dict[str, str] = {}  # our name for each field that any row has, by that name and by the file's
        self._first_dropped: dict[str, str] = {}
        self._formats: Counter[str] = Counter()
        self._read_counts = dict.fromkeys(sources, 0)
        self._kept_counts = dict.fromkeys(sources, 0)
        self._indices = array("q")  # of the kept rows, each within its source
        self._digest = hashlib.sha256()
        self._reads_pictures = reads_pictures
        self._picture_digest = hashlib.sha256()  # of their content, for a path or a PIL image says nothing of that
        self._store = _BlockStore[T]()

        def process_chunk(tuples: list[RowTuple]) -> RowChunk:
            rows = [Row(*values) for values in tuples]
            chunk = RowChunk(rows[0].source)
            chunk.columns = {name: name for row in rows for name in row.fields}
            process(rows, chunk)
            chunk.end_block()
            return chunk

        for chunk in forks.map_in_forks(process_chunk, self._read_chunks(config, validation), _CHUNKS_WITHOUT_FORKS):
            self._add(chunk)
        for name, count in self._kept_counts.items():
            if count == 0:
                reasons = f" left{self._describe_dropped()}" if self.dropped else ""
                raise UsageError(f"{sources[name]} has no rows{reasons}")

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> T:
        index = range(len(self))[index]  # which checks the bounds, and counts a negative index from the end
        return self._store.read_row(index)

    def __iter__(self) -> Iterator[T]:
        for index in range(len(self)):
            yield self[index]

    @property
    def parts(self) -> dict[str, range]:
        """The indices of each source's kept rows, by the source's name."""
        return dict(zip(self._kept_counts, _consecutive_ranges(self._kept_counts.values()), strict=True))

    @property
    def read_parts(self) -> list[range]:
        """The numbers of each source's rows, counted through all that were read, with those that were dropped."""
        return _consecutive_ranges(self._read_counts.values())

    @functools.cached_property
    def numbers(self) -> Ints:
        """[kept rows] each one's number among all that were read."""
        source_starts = np.repeat([part.start for part in self.read_parts], list(self._kept_counts.values()))
        return source_starts + np.array(self._indices, np.int64)

    @property
    def fingerprint(self) -> str:
        """A hash of all rows that were read. It depends neither on where they lie nor on how they are rendered."""
        if self.has_pictures:
            return hashlib.sha256(self._digest.digest() + self._picture_digest.digest()).hexdigest()
        return self._digest.hexdigest()

    @property
    def longest(self) -> int:
        return max(self.lengths)

    def describe(self) -> str:
        text = f"{len(self)} rows"
        if len(self._kept_counts) > 1:
            text += f" ({', '.join(f'{name} {count}' for name, count in self._kept_counts.items())})"
        text += f" of up to {self.longest} tokens"
        if self._formats:
            text += ", from " + " or ".join(f"({names})" for names in self._formats)
        if self.picture_count:
            text += f"; {self.picture_count} pictures in {len(self.picture_tokens)} of them"
            text += f", with {sum(self.picture_tokens)} picture tokens, up to {max(self.picture_tokens)} in a row"
        return text + self._describe_dropped()

    def warn(self) -> None:
        """Print a warning for each way in which kept rows were altered."""
        for reason, count in self.altered.items():
            say(f"warning: in {count} of the {len(self)} rows of {self.source}, {reason}")

    def _read_chunks(self, config: DataConfig, validation: bool) -> Iterator[list[RowTuple]]:
        for source, source_rows in itertools.groupby(read_rows(config, validation), operator.attrgetter("source")):
            for rows in itertools.batched(source_rows, _ROWS_IN_A_CHUNK):
                self._read_counts[source] += len(rows)
                fields = [row.fingerprinted_fields for row in rows]
                if self._reads_pictures:
                    for row in rows:
                        row.fields = _with_files_for_opened_pictures(row.fields)
                    fields = [_without_picture_contents(each) for each in fields]
                self._digest.update(json.dumps(fields, default=_stable_text).encode())
                renamed = {in_file: ours for row in rows for in_file, ours in row.spellings}
                self.columns = renamed | self.columns
                yield [row.as_tuple() for row in rows]

    def _add(self, chunk: RowChunk) -> None:
        self._indices.extend(chunk.indices)
        self._kept_counts[chunk.source] += len(chunk.lengths)
        self._formats += chunk.formats
        self.lengths.extend(chunk.lengths)
        self.dropped += chunk.dropped
        self._first_dropped = chunk.first_dropped | self._first_dropped
        self.altered += chunk.altered
        self.columns |= chunk.columns
        self.has_pictures = self.has_pictures or bool(chunk.picture_keys)
        self._picture_digest.update("".join(chunk.picture_keys).encode())
        for count, tokens in chunk.picture_counts:
            self.picture_count += count
            self.picture_tokens.append(tokens)
        try:
            SPOOL.add(chunk.picture_contents)
            self._store.append(chunk.blocks)
        except OSError as error:
            raise UsageError(
                f"no room for the rows of {self.source} in {tempfile.gettempdir()} (TMPDIR): {error}"
            ) from None

    def _describe_dropped(self) -> str:
        text = ""
        for reason, count in self.dropped.items():
            text += f"; dropped {count} {reason} (first {self._first_dropped[reason]})"
        return text


class _BlockStore[T]:
    """Blocks of rows, in memory while they are few, and else in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._first_rows = array("q", [0])  # [blocks + 1]
        self._offsets = array("q", [0])  # [blocks + 1] in the file
        self._pickle_sizes = array("q")  # [blocks]

    def append(self, blocks: list[Block]) -> None:
        self._file.write(b"".join(block.data for block in blocks))
        for block in blocks:
            self._first_rows.append(self._first_rows[-1] + block.row_count)
            self._offsets.append(self._offsets[-1] + len(block.data))
            self._pickle_sizes.append(block.pickle_size)

    def read_row(self, index: int) -> T:
        block = bisect.bisect_right(self._first_rows, index) - 1
        self._file.seek(self._offsets[block])
        data = self._file.read(self._offsets[block + 1] - self._offsets[block])
        rows = pickle.loads(CODEC.decompress(data, self._pickle_sizes[block]))
        return rows[index - self._first_rows[block]]


def _consecutive_ranges(sizes: Iterable[int]) -> list[range]:
    bounds = itertools.accumulate(sizes, initial=0)
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]


def _with_files_for_opened_pictures(fields: Fields) -> Fields:
    """A row is pickled if it goes to a fork. Its pictures' keys must not depend on whether it does."""
    for name in picture_columns(fields):
        cell = fields[name]
        if isinstance(cell, list):
            fields = fields | {name: [file_if_only_opened(value) for value in cell]}
        else:
            fields = fields | {name: file_if_only_opened(cell)}
    return fields


def _without_picture_contents(fields: Fields) -> Fields:
    """Leave only their number. Spelling their bytes out would take long, and they have a digest of their own."""
    for name in picture_columns(fields):
        values = as_list(fields[name])
        if not any(isinstance(value, str) for value in values):
            fields = fields | {name: len(values)}
    return fields


def _stable_text(value: object) -> str:
    """Spell a value that JSON lacks. An object's default text has its address, which differs from run to run."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))
