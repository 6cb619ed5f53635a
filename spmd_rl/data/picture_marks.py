"""How a chat holds pictures: each is a short mark within its message's text, and the message lists their files.

So a message's content is always text, and all that joins, moves or compares messages does so with their pictures.
A mark has the picture's key and size, from which its ids follow. Users' code sees no marks, but content parts.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from spmd_rl.data.chat import PARTS, Malformed, Message, Messages, Value, as_messages, without_keys
from spmd_rl.data.picture_files import PictureFile, decode_picture, is_decoded, read_picture, unwrap

FILES = "picture_files"  # a message's key
_BREAK = "\ufdd0"  # that of `encoding.py`, which users' processes do not import
OPENER = "\ufdd1"  # of a mark. It and the closer are Unicode's noncharacters
PICTURE_MARK = re.compile("\ufdd1([0-9a-f]{32}):([0-9]+)x([0-9]+)\ufdd2")
EMPTY_MARK = "\ufdd1\ufdd2"  # for a part that leaves its picture to the row's column
_STORED_TYPE = "picture_type"  # the key under which a marked part has the type that it came with
_PART_TYPES = ("image", "image_url", "input_image")
_CONTENT_KEYS = ("content", "value", "output")
_CHAT_KEYS = ("input", "completion")  # of NeMo Gym's request, and of one of NeMo-RL's ranked completions

type Reader = Callable[[Value], PictureFile | None]  # gives None for a picture that is to stay as it is


def mark_of(file: PictureFile) -> str:
    return f"\ufdd1{file.key}:{file.size[0]}x{file.size[1]}\ufdd2"


def split_at_marks(text: str) -> list[str]:
    """Return the marks, and the texts between them that are not empty."""
    if OPENER not in text:
        return [text]
    pieces = []
    start = 0
    for mark in PICTURE_MARK.finditer(text):
        pieces += [text[start : mark.start()], mark[0]]
        start = mark.end()
    return [piece for piece in [*pieces, text[start:]] if piece]


def readable(text: str) -> str:
    """Write each mark as people can read it. The start of its key tells pictures apart."""
    return PICTURE_MARK.sub(lambda mark: f"<picture {mark[1][:8]}>", text)


def files_in(messages: Messages) -> list[PictureFile]:
    return [file for message in messages for file in message.get(FILES, ())]


def files_marked_in(text: str, files: Iterable[PictureFile]) -> tuple[PictureFile, ...]:
    """Return one of these files for each of their marks in the text, in its order."""
    by_mark = {mark_of(file): file for file in files}
    if not by_mark:
        return ()
    return tuple(by_mark[mark[0]] for mark in PICTURE_MARK.finditer(text) if mark[0] in by_mark)


def escape_other_marks(text: str, files: Iterable[PictureFile]) -> str:
    """Let whatever only looks like a mark stay text."""
    if OPENER not in text:
        return text
    own = {mark_of(file) for file in files}
    return PICTURE_MARK.sub(lambda mark: mark[0] if mark[0] in own else OPENER + _BREAK + mark[0][1:], text)


def is_picture_part(part: Value) -> bool:
    return is_decoded(part) or (isinstance(part, dict) and part.get("type") in _PART_TYPES)


def mark_parts(value: Value, read: Reader) -> Value:
    """Return messages, in any stored form, with a part of text that holds a mark in the place of each picture."""
    if isinstance(value, list | tuple):
        return [mark_parts(item, read) for item in value]
    if not isinstance(value, dict):
        return value
    marked = dict(value)
    for key in _CONTENT_KEYS:
        content = value.get(key)
        if content is None or isinstance(content, str):
            continue
        parts = content if isinstance(content, list) else [content]
        if any(is_picture_part(part) for part in parts) and (parts is content or is_decoded(content)):
            marked[key] = [_mark_part(part, read) for part in parts]
    for key in _CHAT_KEYS:
        if key in value and "role" not in value and "type" not in value:
            marked[key] = mark_parts(value[key], read)
    return marked


def _mark_part(part: Value, read: Reader) -> Value:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not is_picture_part(part):
        return part
    kind = "image" if is_decoded(part) else part["type"]
    if kind == "image" and unwrap(part) is None:
        return {"type": "text", "text": EMPTY_MARK, _STORED_TYPE: kind}
    file = read(part)
    if file is None:
        return part
    return {"type": "text", "text": mark_of(file), _STORED_TYPE: kind}


def with_files(messages: Messages, files: Iterable[PictureFile]) -> Messages:
    """Give each message the files of its marks."""
    files = list(files)
    attached = []
    for message in messages:
        own = files_marked_in(message["content"], files)
        if not own:
            attached.append(message)
        elif message["role"] == "assistant":
            raise Malformed("a turn of the assistant has a picture, which no model could have written")
        else:
            attached.append(without_keys(message, PARTS) | {FILES: own})
    return attached


def read_messages(
    value: Value, name: str, folder: str | None, make_plain: Callable[[Value], Value] = lambda value: value
) -> Messages:
    """Do as `as_messages` does, for an environment's or an agent's messages, which may have pictures.

    Paths are relative to `folder`, and are refused if that is None.
    """
    files = []

    def read(part: Value) -> PictureFile:
        files.append(read_picture(part, folder))
        return files[-1]

    messages = [without_keys(message, FILES) for message in as_messages(make_plain(mark_parts(value, read)), name)]
    if any(EMPTY_MARK in message["content"] for message in messages):
        raise Malformed(f"`{name}` has a part of the type `image` with no picture in it")
    return with_files(messages, files)


@dataclass(frozen=True)
class _DecodedOnArrival:
    """Unpickles as a PIL image, so that users' processes do the decoding, and not the rank."""

    file: PictureFile

    def __reduce__(self) -> tuple[object, ...]:
        return decode_picture, (self.file.read(),)


def messages_for_users(messages: Messages) -> Messages:
    """Return messages to be sent to users' code. One with pictures has parts as TRL's do, with PIL images."""
    return [_message_for_users(message) if FILES in message else message for message in messages]


def _message_for_users(message: Message) -> Message:
    by_mark = {mark_of(file): file for file in message[FILES]}
    parts: list[Value] = []
    for piece in split_at_marks(message["content"]):
        if piece in by_mark:
            parts.append({"type": "image", "image": _DecodedOnArrival(by_mark[piece])})
        else:
            parts.append({"type": "text", "text": piece})
    return without_keys(message, FILES) | {"content": parts}


def fields_for_users(value: Value, files: tuple[PictureFile, ...]) -> Value:
    """Return a row's fields to be sent to users' code: with PIL images, and with data URLs in OpenAI's parts."""
    if not files:
        return value
    if isinstance(value, PictureFile):
        return _DecodedOnArrival(value)
    if isinstance(value, list):
        return [fields_for_users(item, files) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"type", "text", _STORED_TYPE}:
        return _part_for_users(value[_STORED_TYPE], files_marked_in(value["text"], files))
    return {key: fields_for_users(item, files) for key, item in value.items()}


def _part_for_users(kind: str, files: tuple[PictureFile, ...]) -> Value:
    if not files:
        return {"type": "image"}
    (file,) = files
    if kind == "image_url":
        return {"type": kind, "image_url": {"url": file.as_data_url()}}
    if kind == "input_image":
        return {"type": kind, "image_url": file.as_data_url(), "detail": "auto"}
    return {"type": kind, "image": _DecodedOnArrival(file)}
