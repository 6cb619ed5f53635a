"""A row's pictures: reading them from its column and its messages, and finding their places in its text."""

import re
from collections.abc import Iterator
from dataclasses import replace

from spmd_rl.data.chat import Malformed, Messages, Value, as_list, holds_something
from spmd_rl.data.fields import KNOWN, PROMPTS, UNUSED, Fields, advise_renaming
from spmd_rl.data.media import names_picture_file, picture_columns
from spmd_rl.data.picture_files import PictureFile, is_address, read_picture, unwrap
from spmd_rl.data.picture_marks import (
    EMPTY_MARK,
    OPENER,
    PICTURE_MARK,
    files_marked_in,
    is_picture_part,
    mark_of,
    mark_parts,
)
from spmd_rl.data.questions import restore_list
from spmd_rl.data.readers import Row
from spmd_rl.data.row_chunk import RowChunk
from spmd_rl.data.row_formats import Content
from spmd_rl.data.tokenizer import Tokenizer

_CHAT_FIELDS = {*PROMPTS, "completion", "completions", "chosen", "rejected"}
_USUAL_MARK = "<image>"  # verl's and ShareGPT's
_SIZE_KEYS = ("max_pixels", "min_pixels", "resized_height", "resized_width")  # which verl reads beside a picture
_OWN_SIZE = "a picture has a size of its own, such as `max_pixels`, which is not used (see --data.max-pixels)"


def read_pictures(row: Row, chunk: RowChunk | None, is_shown: bool = True) -> Row:
    """Return the row with a checked file in the place of each picture. The `chunk` takes over their bytes.

    Unless the row `is_shown` to the model as it is, an address or a name in it is its agent's own business, and stays.
    """
    files = []
    notes = set()

    def read(value: Value) -> PictureFile | None:
        source = unwrap(value)
        if not is_shown and isinstance(source, str) and (is_address(source) or not names_picture_file(source)):
            return None
        file = read_picture(value, row.folder)
        if isinstance(value, dict) and any(value.get(key) for key in _SIZE_KEYS):
            notes.add(_OWN_SIZE)
        files.append(file if chunk is None else chunk.take_picture(file))
        return files[-1]

    fields = dict(row.fields)
    columns = picture_columns(fields)
    if len(columns) > 1:
        raise Malformed(f"it has both `{columns[0]}` and `{columns[1]}`; leave one out: {advise_renaming(columns[:1])}")
    for name in columns:
        cell = fields[name]
        if isinstance(cell, str) and cell.startswith("["):  # a table's list
            cell = restore_list(name, cell)
        if isinstance(cell, list | tuple):
            fields[name] = [read(value) or value for value in cell if holds_something(value)]
        else:
            fields[name] = read(cell) or cell
    for name in fields:
        if name in _CHAT_FIELDS:
            if columns:
                _check_indices(name, fields[name])
            fields[name] = mark_parts(fields[name], read)
    if is_shown and chunk is not None:
        chunk.altered.update(notes if files else _describe_unseen_pictures(fields))
    return replace(row, fields=fields, pictures=tuple(files))


def _check_indices(name: str, chat: Value) -> None:
    """A part may have its picture's `index` in the column. Some sets count anew in each message, which says nothing."""
    contents = [as_list(message.get("content")) for message in as_list(chat) if isinstance(message, dict)]
    parts = [part for content in contents for part in content if isinstance(part, dict) and is_picture_part(part)]
    indices = [part["index"] for part in parts if isinstance(part.get("index"), int) and unwrap(part) is None]
    if len(set(indices)) == len(indices) and indices != sorted(indices):
        raise Malformed(
            f"the parts of `{name}` have the `index` {indices}, but the column's pictures go to them in their order; "
            "reorder those, and drop `index`"
        )


def _describe_unseen_pictures(fields: Fields) -> Iterator[str]:
    """Name the columns that may have been meant as the picture of a row that has none."""
    for name, cell in fields.items():
        if name in KNOWN or name.startswith(UNUSED):
            continue
        first = cell[0] if isinstance(cell, list) and cell else cell
        if isinstance(first, str) and names_picture_file(first):
            yield f"`{name}` may name a picture, which the model is not shown (see --data.columns images={name})"
        elif name == "image" and str(first).isdecimal():
            yield "`image` has a number, so the model is shown no picture; if it stands for a file, give the path"


def refuse_forged_marks(row: Row, text: str) -> None:
    """Text that only looks like one of our marks would get the ids of a picture that is not there."""
    if OPENER in text and len(PICTURE_MARK.findall(text)) != len(files_marked_in(text, row.pictures)):
        raise Malformed("its text has the noncharacters U+FDD1 and U+FDD2, which are reserved for pictures")


def place_pictures(row: Row, content: Content, tokenizer: Tokenizer, chunk: RowChunk) -> Content:
    """Put the pictures of the row's column at their marks, in order. Without marks, they open the user's first turn."""
    files = [file for value in row.fields.values() for file in as_list(value) if isinstance(file, PictureFile)]
    marks = re.compile("|".join(map(re.escape, filter(None, [EMPTY_MARK, _USUAL_MARK, tokenizer.picture_placeholder]))))
    in_prompt = _find_marks(content.prompt, marks)
    found_by_side = [in_prompt + _find_marks(reply, marks) for reply in content.replies if isinstance(reply, list)]
    found_by_side = found_by_side or [in_prompt]
    if not any(found_by_side):
        in_parts = row.pictures[len(files) :]
        files = [file for file in files if file not in in_parts]  # some rows have each picture in both places
        return _put_first(files, content) if files else content

    only_usual = {mark for found in found_by_side for mark in found} == {_USUAL_MARK}
    if only_usual and not (row.pictures or chunk.has_picture_column or tokenizer.has_token(_USUAL_MARK)):
        chunk.altered[f"the text has {_USUAL_MARK}, and the row has no picture"] += 1  # it may speak of SVG
        return content
    for found in found_by_side:
        if len(found) != len(files):
            raise Malformed(
                f"its text has {len(found)} mark(s) for a picture, such as {_USUAL_MARK} or a part of the type "
                f"`image`, but its `images` or `image` has {len(files)}"
            )
    replies = []
    for reply in content.replies:
        replies.append(_fill(reply, marks, iter(files[len(in_prompt) :])) if isinstance(reply, list) else reply)
    return replace(content, prompt=_fill(content.prompt, marks, iter(files)), replies=tuple(replies))


def _find_marks(text_or_chat: str | Messages, marks: re.Pattern[str]) -> list[str]:
    if isinstance(text_or_chat, str):
        return marks.findall(text_or_chat)
    found = []
    for message in text_or_chat:
        if message["role"] != "assistant":
            found += marks.findall(message["content"])
        elif EMPTY_MARK in message["content"]:
            raise Malformed("a turn of the assistant has a picture, which no model could have written")
    return found


def _fill(text_or_chat: str | Messages, marks: re.Pattern[str], files: Iterator[PictureFile]) -> str | Messages:
    if isinstance(text_or_chat, str):
        return marks.sub(lambda _: mark_of(next(files)), text_or_chat)
    filled = []
    for message in text_or_chat:
        if message["role"] == "assistant":
            filled.append(message)
        else:
            filled.append(message | {"content": _fill(message["content"], marks, files)})
    return filled


def _put_first(files: list[PictureFile], content: Content) -> Content:
    marks = "".join(mark_of(file) for file in files)
    if isinstance(content.prompt, str):
        if not content.prompt:
            raise Malformed("`text` is trained whole, so it has no place for a picture; use `prompt` and `completion`")
        return replace(content, prompt=marks + content.prompt)
    if content.prompt:
        return replace(content, prompt=_before_first_question(marks, content.prompt))
    return replace(content, replies=tuple(_before_first_question(marks, reply) for reply in content.replies))


def _before_first_question(marks: str, messages: Messages) -> Messages:
    for index, message in enumerate(messages):
        if message["role"] == "user":
            return [*messages[:index], message | {"content": marks + message["content"]}, *messages[index + 1 :]]
    raise Malformed(f"it has a picture, but neither a turn of the user nor a mark such as {_USUAL_MARK}")
