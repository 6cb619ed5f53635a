"""A few rows that are processed together. Each is kept, dropped and counted, or refused with its place in the file."""

import pickle
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import jinja2
import pyarrow

from spmd_rl.batch import Picture
from spmd_rl.data.chat import Malformed, Unusable
from spmd_rl.data.media import PICTURE_NAMES
from spmd_rl.data.picture_files import PictureFile
from spmd_rl.data.readers import Row
from spmd_rl.errors import UsageError

CODEC = pyarrow.Codec("snappy")  # zlib takes ten times as long

# Short rows are far quicker to pickle together. A block ends at the first of these limits.
_BLOCK_TOKENS = 1024
_BLOCK_ROWS = 16


@dataclass(frozen=True)
class Block:
    """A compressed pickle of a list of kept rows."""

    data: bytes
    pickle_size: int  # before compression
    row_count: int


class RowChunk:
    """The result for a few rows of one source. One process fills it, and a `Dataset` adds it to the others."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.indices: list[int] = []  # of the kept rows, within their source
        self.lengths: list[int] = []  # of the kept rows, in tokens
        self.blocks: list[Block] = []
        self.dropped: Counter[str] = Counter()  # by the reason
        self.first_dropped: dict[str, str] = {}  # by the reason: which row, and perhaps why
        self.altered: Counter[str] = Counter()  # the kept rows of which the model does not see all, by the reason
        self.formats: Counter[str] = Counter()  # by the names of the fields that were read
        self.columns: dict[str, str] = {}  # our name for each field that any row has
        self.picture_keys: list[str] = []  # of all rows that were read, for the fingerprint
        self.picture_contents: dict[str, bytes] = {}  # by key, of those that came within the rows
        self.picture_counts: list[tuple[int, int]] = []  # of each kept row that has any: its pictures, and their tokens
        self._open_block: list[object] = []
        self._open_block_tokens = 0

    @contextmanager
    def handling_errors(self, row: Row) -> Iterator[None]:
        """Count a row as dropped if it is `Unusable`, or if the chat template refuses it.

        Any other fault of the row becomes an error that says where it is.
        """
        try:
            yield
        except Unusable as error:
            self._drop(row, error.reason)
        except Malformed as error:
            raise UsageError(f"{row.place}: {error}") from None
        except UnicodeEncodeError:
            raise UsageError(f"{row.place}: it holds half of a surrogate pair, which is not text") from None
        except TypeError as error:
            raise UsageError(f"{row.place}: a field has a value of the wrong type: {error}") from None
        except jinja2.TemplateError as error:
            self._drop(row, "that the chat template refuses", f": {error!s:.200}")

    def _drop(self, row: Row, reason: str, detail: str = "") -> None:
        self.dropped[reason] += 1
        source = f" of {self.source}" if self.source else ""
        self.first_dropped.setdefault(reason, f"row {row.index + 1}{source}{detail}")

    @property
    def has_picture_column(self) -> bool:
        return any(name.lower() in PICTURE_NAMES for name in self.columns)

    def take_picture(self, file: PictureFile) -> PictureFile:
        """Return the file without its bytes, which can be read again once a `Dataset` has added this chunk."""
        self.picture_keys.append(file.key)
        if not isinstance(file.content, bytes):
            return file
        self.picture_contents[file.key] = file.content
        return replace(file, content=None)

    def keep(self, row: Row, item: object, length: int, pictures: tuple[Picture, ...] = ()) -> None:
        """Store `item`, the prompt or the example that was made from the row."""
        if pictures:
            self.picture_counts.append((len(pictures), sum(picture.tokens for picture in pictures)))
        self.indices.append(row.index)
        self.lengths.append(length)
        self._open_block.append(item)
        self._open_block_tokens += length
        if self._open_block_tokens >= _BLOCK_TOKENS or len(self._open_block) == _BLOCK_ROWS:
            self.end_block()

    def end_block(self) -> None:
        if not self._open_block:
            return
        pickled = pickle.dumps(self._open_block, pickle.HIGHEST_PROTOCOL)
        self.blocks.append(Block(CODEC.compress(pickled, asbytes=True), len(pickled), len(self._open_block)))
        self._open_block = []
        self._open_block_tokens = 0
