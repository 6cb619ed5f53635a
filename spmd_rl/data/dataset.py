"""What prompts and examples have in common: reading a source once, and holding the result in little memory."""

import hashlib
import itertools
import json
import pickle
import re
import tempfile
import weakref
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jinja2

from spmd_rl.config import DataConfig
from spmd_rl.data import row_layouts
from spmd_rl.data.chat import Chat, Malformed, Tools
from spmd_rl.data.readers import Row, read_rows
from spmd_rl.data.row_layouts import Content
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.errors import UsageError

_ROWS_AT_ONCE = 256
_BYTES_IN_MEMORY = 64 * 2**20


class Dataset[T](Sequence[T]):
    """The rows of one source that are kept, and a count of the others. Many rows wait in a temporary file."""

    def __init__(self, config: DataConfig, validation: bool) -> None:
        self._config, self._validation = config, validation
        self.source = (config.val if validation else config.train) or ""
        self.lengths = array("q")  # in tokens
        self.dropped: Counter[str] = Counter()  # by the reason
        self.layouts: Counter[str] = Counter()  # by the fields that were read
        self.columns: dict[str, str] = {}  # the fields of any row, by our name and by the file's
        self._store, self._bounds = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY), array("q", [0])  # noqa: SIM115
        weakref.finalize(self, self._store.close)
        self._digest = hashlib.sha256()

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> T:  # type: ignore[override]
        index = range(len(self))[index]
        self._store.seek(self._bounds[index])
        return pickle.loads(zlib.decompress(self._store.read(self._bounds[index + 1] - self._bounds[index])))

    def read(self) -> Iterator[tuple[Row, ...]]:
        """The source's rows, a few at a time. The caller keeps or drops each. Keeping none is an error."""
        for rows in itertools.batched(read_rows(self._config, self._validation), _ROWS_AT_ONCE):
            self._digest.update(json.dumps([row.fields for row in rows], default=_stable_text).encode())
            self.columns = {old: new for row in rows for old, new in row.spellings} | self.columns
            self.columns |= {name: name for row in rows for name in row.fields}
            yield rows
        if not self.lengths:
            raise UsageError(f"{self.source} has no rows{' left' + self._losses() if self.dropped else ''}")

    def content(self, row: Row, layout: Callable[[row_layouts.Fields], Content], tokenizer: Tokenizer) -> Content:
        """What `layout` finds in the row, as a chat wherever it should be one, and with its system message."""
        content, system = layout(row.fields), row_layouts.system_of(row.fields) or self._config.system_prompt
        self.layouts[content.source] += 1
        prompt, replies = content.prompt, content.replies
        if isinstance(prompt, str):
            if not prompt or (system is None and not (content.is_question and tokenizer.has_chat_template)):
                return replace(content, replies=tuple("\n" + x for x in replies)) if content.is_question else content
            prompt = [{"role": "user", "content": prompt}]
            replies = tuple([{"role": "assistant", "content": reply}] for reply in replies)
        if not tokenizer.has_chat_template:
            raise Malformed(
                "a chat or a system prompt needs a chat template, which the tokenizer lacks; "
                "use plain text, or another --model.tokenizer"
            )
        if system is not None and (prompt or replies[0])[0]["role"] != "system":
            prompt = [{"role": "system", "content": system}, *prompt]
        return replace(content, prompt=prompt, replies=replies)

    def keep(self, item: T, length: int) -> None:
        try:
            self._bounds.append(self._bounds[-1] + self._store.write(zlib.compress(pickle.dumps(item), 1)))
        except OSError as error:
            raise UsageError(
                f"no room for the rows of {self.source} in {tempfile.gettempdir()} (TMPDIR): {error}"
            ) from None
        self.lengths.append(length)

    @property
    def fingerprint(self) -> str:
        """Of the rows, wherever they lie and however they are rendered."""
        return self._digest.hexdigest()

    @property
    def longest(self) -> int:
        return max(self.lengths)

    def describe(self) -> str:
        fields = " or ".join(f"({name})" for name in self.layouts)
        sizes = f"{len(self)} rows of up to {self.longest} tokens"
        return f"{sizes}{fields and ', from '}{fields}{self._losses()}"

    def _losses(self) -> str:
        return "".join(f"; dropped {count} {reason}" for reason, count in self.dropped.items())


def chat_of(row: Row, messages: list[Any], tools: Tools | None = None) -> Chat:
    """These messages, with the row's own switches. An environment's `tools` take the place of the row's."""
    return Chat(messages, tools or row_layouts.tools_of(row.fields), row_layouts.thinking_of(row.fields))


@contextmanager
def blaming(row: Row) -> Iterator[None]:
    """Turns what is wrong with a row into an error that says where it is."""
    try:
        yield
    except Malformed as error:
        raise UsageError(f"{row.place}: {error}") from None
    except UnicodeEncodeError:
        raise UsageError(f"{row.place}: it holds half of a surrogate pair, which is not text") from None
    except (jinja2.TemplateError, TypeError) as error:
        raise UsageError(f"{row.place}: the chat template refuses it: {error}") from None


def check_ids(row: Row, ids: Sequence[int], vocab_size: int) -> None:
    if max(ids, default=0) >= vocab_size:
        raise UsageError(
            f"{row.place}: token {max(ids)} is outside the model's vocabulary of {vocab_size}; "
            "is --model.tokenizer the right one?"
        )


def _stable_text(value: Any) -> str:
    """For what JSON lacks. An object's default text has its address, which differs from run to run."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))
