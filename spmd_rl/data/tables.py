"""Rows from CSV and TSV, as spreadsheets and people write them. Every cell stays text."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

from spmd_rl.config.limits import ROW_CHARACTERS, ROW_TOO_LARGE
from spmd_rl.data.fields import ANSWERS, Naming
from spmd_rl.data.text import Broken, Record, check_decoded

_DELIMITERS = ",\t;|"
_LINES_TO_HEADER = 30
_TOTALS = ("total", "totals", "grand total", "subtotal")
_COMMA_NUMBER = re.compile(r"\s*[-+]?(\d+|\d{1,3}([.\xa0\u202f]\d{3})+),\d+\s*")


@dataclass(frozen=True)
class _Header:
    at: int  # its line, from 0
    delimiter: str
    names: list[str]
    is_spaced: bool  # a space follows each delimiter


def table_records(
    file: TextIO, delimiter: str, naming: Naming, decimal_comma: bool | None, skipped: Counter[str]
) -> Iterator[Record]:
    """`delimiter` is the one that the file's name suggests. Lines that are neither rows nor blank are counted."""
    csv.field_size_limit(ROW_CHARACTERS)
    lines = _lines(file)
    first = list(itertools.islice(itertools.dropwhile(lambda line: not line[1].strip(), lines), _LINES_TO_HEADER))
    if (header := _header([text for _, text in first], delimiter, naming)) is None:
        return
    names, before = header.names, first[header.at][0]
    if repeated := [name for name, count in Counter(names).items() if count > 1 and name]:
        raise Broken(f"line {before}", f"the header has `{repeated[0]}` twice")
    skipped["above the header"] += sum(bool(text.strip(f"{_DELIMITERS} \n")) for _, text in first[: header.at])
    keys = [name or f"column_{at}" for at, name in enumerate(names, 1)]
    answers = [key for key in keys if naming.meaning(key).rpartition(".")[2] in ANSWERS]

    rest = (text for _, text in itertools.chain(first[header.at + 1 :], lines))
    reader = csv.reader(rest, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
    while True:
        place = f"line {before + reader.line_num + 1}"
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            quoting = f'{error}; a cell that begins with " must end with one, and double those within it'
            raise Broken(place, ROW_TOO_LARGE if "limit" in str(error) else quoting) from None
        if not (filled := _trimmed(cells)):
            continue
        if filled == names:
            skipped["that repeat the header"] += 1
            continue
        if len(filled) > len(names) or len(cells) < len(names):
            raise Broken(
                place,
                f"it has {len(cells)} cells, and the header {len(names)} ({', '.join(keys):.200}); "
                f"a cell that holds {header.delimiter!r} or a line break must be in double quotes",
            )
        if filled[0].lower().rstrip(":") in _TOTALS and len(names) > 1:
            raise Broken(place, f"it looks like a spreadsheet's line of totals ({filled[0]!r}); remove it")
        row = dict(zip(keys, cells, strict=False))
        for key in (key for key in answers if _COMMA_NUMBER.fullmatch(row[key])):
            if decimal_comma:
                row[key] = row[key].replace(".", "").replace(",", ".")
            elif decimal_comma is None and header.delimiter == ";":
                raise Broken(place, f"`{key}` is {row[key]!r}; say by --data.decimal-comma True or False what that is")
        yield place, row


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(ROW_CHARACTERS + 1), ""), 1):
        if len(line) > ROW_CHARACTERS:
            raise Broken(f"line {number}", ROW_TOO_LARGE)
        check_decoded(line, number)
        if line != "\x1a":
            yield number, line.lstrip("\ufeff")


def _header(lines: list[str], usual: str, naming: Naming) -> _Header | None:
    """The first line with the most names that we know, or failing that, with the most cells."""
    candidates = [
        _Header(at, delimiter, names, 0 < line.count(f"{delimiter} ") >= len(names) - 1)
        for at, line in enumerate(lines)
        for delimiter in dict.fromkeys(usual + _DELIMITERS)
        if (names := _trimmed(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))))
    ]
    if known := [each for each in candidates if naming.known(each.names)]:
        return max(known, key=lambda each: (naming.known(each.names), -each.at, len(each.names)))
    plain = [each for each in candidates if all(len(name.split()) < 3 for name in each.names)]
    return max(plain or candidates[:1], key=lambda each: sum(map(bool, each.names)), default=None)


def _trimmed(cells: list[str]) -> list[str]:
    """Without blanks around them, and without the empty ones at the end."""
    stripped = [cell.strip() for cell in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped
