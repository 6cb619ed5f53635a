"""The built-in rewards. They have no time limit of their own, so they run only in a worker process."""

import functools
import logging
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from spmd_rl.data.fields import ANSWERS

SECONDS_PER_COMPLETION = 5.0

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?(?:{_DIGITS}|(?<![\w.])\.\d+)")
_LONE_NUMBER = re.compile(rf"[\s*]*(-?)\\?\$?(-?{_DIGITS})\$?[\s*.]*")
_TYPED_NUMBER = re.compile(r"[-+\u2212]?(0|(?!0)\d+|\d{1,3}([\xa0\u202f]\d{3})+)(\.\d+)?([eE][-+]\d\d\d?)?")
_DELIMITER = re.compile(r"(?<!\\)\$|\\[(\[]")
_WORD = re.compile(r"(?<![\\{\w])[A-Za-z]{3,}\b(?![^{]*\})")  # not a LaTeX command, and not in braces
_BOX, _BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{"), re.compile(r"(?<!\\)[{}]")
_JOINT = re.compile(  # it may begin with a unit or the like, if `and` follows
    r"(?:[^.\n]{1,40}\band\b)?(?:[\s,;$]|\\[][(),; ]|\\q?quad|\\text\{|\}|\b(?:and|or)\b|\b[a-zA-Z](?:_\d)? ?=)*"
)
_HASH_MARK = re.compile(r"####[ \t]*(?:\n\s*)?([^\n#]+)")


def gold_answer(fields: Mapping[str, Any]) -> str | None:
    """A row's answer as text, or None if it has none."""
    verl = fields.get("reward_model")
    for value in (verl.get("ground_truth") if isinstance(verl, dict) else None, *map(fields.get, ANSWERS)):
        if isinstance(value, str | int | float | Decimal) and str(value).strip():
            return _plain_if_number(str(value))
    return None


def math(completion: str, answer: str) -> float | None:
    """1 if the completion's final answer equals `answer`, else 0. None if `answer` itself cannot be read."""
    parse, verify = _math_verify()
    gold = parse(_as_latex(_marked(answer) or answer.strip()))
    if not gold:
        return None
    if "<think>" in (reply := completion.rpartition("</think>")[2]):  # it never came to an answer
        return 0.0
    final = _marked(reply)
    return float(verify(gold, parse(reply if final is None else _as_latex(final))))


def last_number(completion: str, answer: str) -> float | None:
    """1 if the last number in the completion is the last number in `answer`, else 0. None if that has none."""
    given, gold = ([Decimal(n.replace(",", "")) for n in _NUMBER.findall(text)[-1:]] for text in (completion, answer))
    return float(given == gold) if gold else None


BUILT_IN: dict[str, Callable[[str, str], float | None]] = {"math": math, "last_number": last_number}


def _plain_if_number(text: str) -> str:
    """As a spreadsheet may write it: with spaces, a typographic minus, or an exponent, whose e would be Euler's."""
    if not _TYPED_NUMBER.fullmatch(text.strip()):
        return text
    number = Decimal("".join(text.split()).replace("\u2212", "-"))
    return f"{number:f}".rstrip("0").rstrip(".") if "." in f"{number:f}" else f"{number:f}"


def _marked(text: str) -> str | None:
    """What the last boxes, `####` or `<answer>` hold, whichever comes last."""
    found: list[tuple[int, str]] = []
    for mark in _HASH_MARK.finditer(text):
        if _LONE_NUMBER.fullmatch(mark[1]) or not text[mark.end() :].strip():  # else it is a Markdown heading
            found.append((mark.start(), mark[1].strip()))
    if boxes := _last_boxes(text):
        found.append((boxes[-1][0], ", ".join(dict.fromkeys(text[start:end].strip() for start, end in boxes))))
    before, closer, _ = text.rpartition("</answer>")
    if closer and (start := before.rfind("<answer>")) >= 0:  # a box within it comes later, and counts
        found.append((start, before[start + len("<answer>") :].strip()))
    return max(found)[1] if found else None


def _last_boxes(text: str) -> list[tuple[int, int]]:
    """Where their contents lie. Boxes with no more than `and`, `or` or a comma between them are one answer."""
    boxes, following = list[tuple[int, int]](), 0
    for box in reversed(list(_BOX.finditer(text))):
        end = _closing_brace(text, box.end())
        if end is None or (boxes and not (end < following and _JOINT.fullmatch(text, end + 1, following))):
            break
        boxes.insert(0, (box.end(), end))
        following = box.start()
    return boxes


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return brace.start()
    return None


def _as_latex(answer: str) -> str:
    if number := _LONE_NUMBER.fullmatch(answer):
        answer = number[1] + number[2].replace(",", "")
    elif _DELIMITER.search(answer) or (_WORD.search(answer) and _NUMBER.search(answer)):
        return answer  # a sentence, in which math-verify finds the value by itself
    return f"\\boxed{{{answer}}}"


@functools.cache
def _math_verify() -> tuple[Callable[..., list[Any]], Callable[..., bool]]:
    import math_verify  # noqa: PLC0415  # with SymPy, it would slow the start of every worker

    # Its own time limits are signals, which work on the main thread only, and it warns when they are off.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    parse = functools.partial(math_verify.parse, parsing_timeout=None)
    parse("$x + 1$")  # builds the grammar's tables, which should not count against a completion's time
    return parse, functools.partial(math_verify.verify, timeout_seconds=None)
