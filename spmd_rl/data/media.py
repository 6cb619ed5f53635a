"""Recognizes the columns in which a row has pictures, sound or video."""

import functools
import re

from spmd_rl.data.chat import holds_something
from spmd_rl.data.fields import KNOWN, Fields

PICTURE_NAMES = ("images", "image")  # the columns that a model with a vision tower is shown
_WORD = r"(?:image|img|picture|photo|screenshot|video|audio)s?"
_PREFIX = r"(?:(?:decoded|encoded|base64|input|query|question|prompt|context|source|raw|chosen|rejected)_?)?"
_SUFFIX = r"(?:_?(?:url|uri|link|path|file|filename|file_name|filepath|file_path|bytes|base64|b64|data|array|list)s?)?"
_MEDIA_NAME = re.compile(rf"{_PREFIX}{_WORD}{_SUFFIX}(?:_?\d+)?|pixel_values(?:_videos)?|multi_?modal_(?:data|inputs)")
_RELATED_NAME = re.compile(rf"(?:\A|_){_WORD}(?:\Z|_)")  # such as `image_id` and `docker_image`
_PLACEHOLDER = re.compile(rf"<\|?{_WORD}(?:[ _]?\d+|_pad)?\|?>|<start_of_image>|<\|vision_start\|>", re.IGNORECASE)
_OTHER_PLACEHOLDER = re.compile(r"<\|?(?:video|audio)s?(?:[ _]?\d+|_pad)?\|?>", re.IGNORECASE)
_MEDIA_FILE = re.compile(r"\.(?:png|jpe?g|gif|webp|bmp|tiff?|mp4|avi|mov|mkv|webm|wav|mp3|flac|ogg|m4a)", re.IGNORECASE)
_CONTAINER_IMAGE = re.compile(r"[\w./-]+(?:@sha256)?:[\w.-]+")  # such as python:3.12
_DATA_URLS = ("data:image/", "data:audio/", "data:video/")


def media_columns(fields: Fields, has_pictures: bool = False) -> list[str]:
    """List the columns that hold media for the model. If it `has_pictures`, those account for the text's marks."""
    placeholder = _OTHER_PLACEHOLDER if has_pictures else _PLACEHOLDER
    columns = _extra_columns(tuple(fields))
    return [name for name, normalized in columns if _is_media(normalized, fields[name], fields, placeholder)]


def picture_columns(fields: Fields) -> list[str]:
    """List those of `images` and `image` that hold pictures."""
    columns = [(name, normalized) for name, normalized in _extra_columns(tuple(fields)) if normalized in PICTURE_NAMES]
    return [name for name, normalized in columns if _is_media(normalized, fields[name], fields, _PLACEHOLDER)]


def names_picture_file(text: str) -> bool:
    return text.startswith("data:image/") or _MEDIA_FILE.fullmatch(text, max(text.rfind("."), 0)) is not None


@functools.lru_cache(64)
def _extra_columns(names: tuple[str, ...]) -> list[tuple[str, str]]:
    """List the columns that no row format reads, each with its normalized name."""
    return [(name, re.sub(r"[\s.-]+", "_", name.strip().lower())) for name in names if name not in KNOWN]


def _is_media(name: str, value: object, fields: Fields, placeholder: re.Pattern[str]) -> bool:
    if value is None or isinstance(value, bool):
        return False
    first = value
    if isinstance(value, list) and value:
        first = value[0]
    if _is_media_object(first):
        return True
    is_file = isinstance(first, str) and _MEDIA_FILE.fullmatch(first, max(first.rfind("."), 0)) is not None
    has_media_name, has_related_name = _judge_name(name)
    if not (is_file or has_media_name or has_related_name) or not holds_something(value):
        return False
    if has_media_name and (is_file or not _is_count_or_container(value)):
        return True
    if is_file and has_related_name and re.match(_WORD, name):  # such as `image_name`
        return True
    if isinstance(value, int | float) and not has_media_name and not name.endswith("id"):  # such as `num_images`
        return False
    # The column alone leaves it open, so it counts only if the text has a placeholder such as <image>.
    return any(placeholder.search(str(fields[known])) for known in KNOWN.intersection(fields))


@functools.lru_cache(1024)
def _judge_name(name: str) -> tuple[bool, bool]:
    """Tell whether a name means media, and whether it has a word for media in it."""
    return _MEDIA_NAME.fullmatch(name) is not None, _RELATED_NAME.search(name) is not None


def _is_media_object(value: object) -> bool:
    """Whether it is a decoded picture, a data URL, or a file or a sound as `datasets` stores them."""
    if isinstance(value, str):
        return value.startswith(_DATA_URLS)
    if isinstance(value, dict):
        is_file = isinstance(value.get("bytes"), bytes) and value.keys() <= {"bytes", "path"}
        return is_file or value.keys() >= {"array", "sampling_rate"}
    return type(value).__module__.startswith("PIL.")


def _is_count_or_container(value: object) -> bool:
    if isinstance(value, str):
        is_switch = value.strip().lower() in ("true", "false", "yes", "no")  # a table's cells are all text
        return is_switch or value.isdigit() or _CONTAINER_IMAGE.fullmatch(value) is not None
    return isinstance(value, int | float)
