"""Text from a file's bytes, however it was saved, and the JSON values in it."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from spmd_rl.config.limits import ROW_CHARACTERS, ROW_TOO_LARGE, TOO_DEEP
from spmd_rl.data.chat import Malformed

type Record = tuple[str, Any]  # where in its file, and the value

_UNDECODED = re.compile("[\udc80-\udcff]")
_BLANK = re.compile("[\\s\ufeff\x1a]*")  # with the BOMs of files that were joined, and DOS's end mark
_FIRST_READ = 2**16


class Broken(Exception):
    """A file cannot be read on from this place."""

    def __init__(self, place: str, cause: str) -> None:
        super().__init__(f"{place}: {cause}")


def decoded(file: Any, encoding: str | None) -> TextIO:
    """With \\n for every kind of line end. A byte-order mark overrides `encoding`."""
    shown = json.detect_encoding(file.peek(4)[:4])
    is_marked = shown in ("utf-8-sig", "utf-16", "utf-32")
    return io.TextIOWrapper(file, shown if is_marked else encoding or shown, errors="surrogateescape")


def check_decoded(text: str, first_line: int) -> None:
    if not text.isascii() and (found := _UNDECODED.search(text)):
        raise Broken(
            f"line {first_line + text.count(chr(10), 0, found.start())}",
            f"not UTF-8 text (byte {ord(found[0]) & 0xFF:#x}); name its --data.encoding, such as cp1252",
        )


def json_records(file: TextIO) -> Iterator[Record]:
    """Values one after another, or the items of arrays. The content decides, since either comes under either name."""
    reader, number = _JsonReader(file), 0
    while first := reader.peek():
        if first != "[":
            yield f"line {reader.line}", reader.value()
            reader.skip(",")
            continue
        reader.skip("[")
        while not reader.skip("]"):
            yield f"row {(number := number + 1)}", reader.value()
            if not reader.skip(",") and reader.peek() != "]":
                raise Broken(f"line {reader.line}", f"not valid JSON: row {number} is followed by neither , nor ]")


class _JsonReader:
    """Holds little more than one value at a time."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at, self.line = file, "", 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)

    def peek(self) -> str:
        """The next character that is not blank, or none at the end."""
        while True:
            self._move_to(_BLANK.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - len("-Infinity") - 4
                if may_go_on and len(self._text) - self._at > ROW_CHARACTERS:
                    raise Broken(f"line {self.line}", ROW_TOO_LARGE) from None
                near = self._text[max(error.pos - 20, self._at) : error.pos + 20]
                line = self.line + self._text.count("\n", self._at, error.pos)
                if may_go_on and self._read_on():
                    continue
                where = f" on line {line}" * (line > self.line)
                raise Broken(f"line {self.line}", f"not valid JSON: {error.msg}{where}, near {near!r}") from None
            except (ValueError, RecursionError) as error:
                raise Broken(f"line {self.line}", str(error) if isinstance(error, ValueError) else TOO_DEEP) from None
            check_decoded(self._text[self._at : end], self.line)
            self._move_to(end)
            return value

    def _move_to(self, at: int) -> None:
        self.line, self._at = self.line + self._text.count("\n", self._at, at), at

    def _read_on(self) -> bool:
        rest = self._text[self._at :]
        more = self._file.read(max(len(rest), _FIRST_READ))
        self._text, self._at = rest + more, 0
        return bool(more)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    for key, value in pairs if len(found) < len(pairs) else ():
        if value is not found[key] and value != found[key]:
            raise Malformed(f"`{key:.60}` is given twice, with different values")
    return found
