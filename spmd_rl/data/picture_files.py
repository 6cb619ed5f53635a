"""A picture's file, from any of the forms in which rows, tools and agents have one. Nothing is fetched from a network.

A picture is decoded once when it is read, to check it, and again whenever its pixels are needed. In between there are
only the bytes of its file, and those of a row's picture are on the disk.
"""

import base64
import binascii
import functools
import hashlib
import io
import os
import re
import tempfile
import urllib.parse
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

from spmd_rl.config.limits import PICTURE_BYTES, PICTURE_PIXELS
from spmd_rl.data.chat import Malformed, Value
from spmd_rl.errors import RunError

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_ADDRESS = re.compile(r"\s*([a-z][a-z0-9+.-]*:)?//", re.IGNORECASE)
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "source", "base64")  # of an object that wraps a picture
_BARE_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|UklGR|R0lGOD)[A-Za-z0-9+/\r\n]{40}")  # of a PNG, a JPEG, a WebP or a GIF
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")  # greys of more than 8 bits
_ORIENTATION = 0x0112  # the tag of EXIF
_TURNED_SIDEWAYS = (5, 6, 7, 8)
_FILES_REMEMBERED = 32  # an agent sends its earlier pictures again with every call


@dataclass(frozen=True)
class PictureFile:
    """A picture that is known to decode."""

    key: str  # a hash of the file's bytes
    size: tuple[int, int]  # its width and height, once it is upright
    content: bytes | str | None = field(compare=False, repr=False)  # the bytes, a path, or None if `SPOOL` has it

    def read(self) -> bytes:
        if isinstance(self.content, bytes):
            return self.content
        if self.content is None:
            return SPOOL.read(self.key)
        try:
            content = Path(self.content).read_bytes()
        except OSError as error:
            raise RunError(f"the picture {self.content} can no longer be read: {error}") from None
        if _key_of(content) != self.key:
            raise RunError(f"the picture {self.content} has changed since the run began")
        return content

    def as_data_url(self) -> str:
        content = self.read()
        kind = str(_open(content).get_format_mimetype()).replace("image/mpo", "image/jpeg")
        return f"data:{kind};base64,{base64.b64encode(content).decode()}"


class _Spool:
    """The pictures that came within rows, in a temporary file. Every rank has all, so only keys pass between ranks."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[int, int]] = {}  # by key: the offset and the length

    @functools.cached_property
    def _file(self) -> io.BufferedRandom:
        return tempfile.TemporaryFile()

    def add(self, contents: dict[str, bytes]) -> None:
        for key, content in contents.items():
            if key not in self._places:
                offset = self._file.tell()
                self._file.write(content)
                self._file.flush()
                self._places[key] = (offset, len(content))

    def read(self, key: str) -> bytes:
        offset, length = self._places[key]
        return os.pread(self._file.fileno(), length, offset)


SPOOL = _Spool()


def is_decoded(value: object) -> TypeGuard["Image"]:
    """Whether it is an image of PIL, which need not have been imported. Comparing one would decode it."""
    return hasattr(value, "getbands")


def unwrap(value: Value) -> Value:
    """Return the PIL image, the bytes, the path or the URL within a content part or a cell, or None if it has none."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) and _BARE_BASE64.match(value):
        return f"data:image/*;base64,{value}"
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("data"), str):  # Anthropic's and MCP's
        return f"data:image/*;base64,{value['data']}"
    for key in _SOURCE_KEYS:
        source = unwrap(value.get(key))
        is_empty = source is None or (isinstance(source, str | bytes) and not source)  # as a table fills unused keys
        if not is_empty:
            return source
    return None


def is_address(source: object) -> bool:
    return isinstance(source, str) and _ADDRESS.match(source) is not None and not source.startswith("file://")


def read_picture(value: Value, folder: str | None = "") -> PictureFile:
    """Check a picture, or raise `Malformed`. A path is relative to `folder`, and is refused if that is None."""
    source = unwrap(value)
    if is_decoded(source):
        return _check(_encode(source))
    if isinstance(source, bytes | bytearray):
        return _check(bytes(source))
    if not isinstance(source, str):
        raise Malformed(f"a picture must be a PIL image, a path, bytes or a data URL, not {value!r:.80}")
    if source.startswith("data:"):
        return _check(_read_data_url(source))
    if is_address(source):
        raise Malformed(
            f"the picture {source!r:.120} is at a network address, and nothing is fetched: download it, "
            "and give its path or a data URL"
        )
    if folder is None:
        raise Malformed(f"a picture must come as a data URL here, not as {source!r:.80}")
    return _read_file(source, folder)


def decode_picture(content: bytes, least_size: tuple[int, int] | None = None) -> "Image":
    """Decode a file that has been checked, as a viewer shows it: upright, in RGB, and white where it is transparent.

    With a `least_size`, a JPEG may come smaller than it is, which is quicker.
    """
    import PIL.Image  # noqa: PLC0415 - most processes of rewards and episodes never need it
    from PIL import ImageOps  # noqa: PLC0415

    image = _open(content)
    if least_size is not None:
        image.draft(None, least_size)
    upright = _with_8_bits(ImageOps.exif_transpose(image))
    if upright.has_transparency_data:
        upright = PIL.Image.alpha_composite(PIL.Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
    return upright.convert("RGB")


def _with_8_bits(image: "Image") -> "Image":
    """Scale greys of 16 bits, or floats from 0 to 1. PIL would only clip them, and leave a white or a black picture."""
    if image.mode not in _DEEP_MODES:
        return image
    import numpy as np  # noqa: PLC0415
    import PIL.Image  # noqa: PLC0415

    values = np.array(image, np.float32)
    least = values.min()
    most = values.max()
    if not 0 <= least <= most <= 65535:
        raise Malformed(f"a picture has values from {least:g} to {most:g}, which are no greys; save it with 8 bits")
    if image.mode == "F" and most <= 1:
        values *= 255
    elif most > 255:
        values /= 257
    return PIL.Image.fromarray(values.round().astype(np.uint8))


def file_if_only_opened(value: Value) -> Value:
    """Return the bytes of a PIL image that is not decoded yet, and any other value as it is.

    Decoding it, as pickling does too, would leave its pixels with the caller, who may hold many.
    """
    if not (is_decoded(value) and getattr(value, "tile", None) and value.format in (*_FORMATS, "MPO")):
        return value
    if value.tell() != 0:  # a later frame
        return value
    file = getattr(value, "fp", None)
    try:
        if file is None or file.closed:
            return Path(getattr(value, "filename", "")).read_bytes()
        file.seek(0)  # its name may be another file's by now. PIL seeks before it decodes
        return file.read()
    except (OSError, ValueError):
        return value


def _open(content: bytes) -> "ImageFile":
    import PIL.Image  # noqa: PLC0415

    return PIL.Image.open(io.BytesIO(content), formats=_FORMATS)


def _key_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _read_data_url(url: str) -> bytes:
    header, _, text = url.partition(",")
    if not header.endswith(";base64"):
        raise Malformed(f"a picture's data URL must begin like data:image/png;base64, and not {url!r:.40}")
    try:
        return base64.b64decode(text)
    except (binascii.Error, ValueError) as error:
        raise Malformed(f"a picture's data URL is not valid base64: {error}") from None


def _read_file(name: str, folder: str) -> PictureFile:
    if name.startswith("file://"):
        name = urllib.parse.unquote(name.removeprefix("file://"))
    try:
        path = Path(folder, Path(name).expanduser()).absolute()
        if not path.is_file():
            raise Malformed(f"there is no picture {path!s:.300}")
        with path.open("rb") as file:
            content = file.read(PICTURE_BYTES + 1)
    except (OSError, RuntimeError) as error:
        raise Malformed(f"the picture {name!r:.120} cannot be read: {error!s:.120}") from None
    try:
        checked = _check(content)
    except Malformed as error:
        raise Malformed(f"{path}: {error}") from None
    return PictureFile(checked.key, checked.size, str(path))


def _encode(image: "Image") -> bytes:
    """Return a file with the image's pixels. One that was only opened stays so."""
    from PIL import ImageOps  # noqa: PLC0415

    check_size(image.size)
    content = file_if_only_opened(image)
    if isinstance(content, bytes):
        return content
    file = io.BytesIO()
    try:
        upright = ImageOps.exif_transpose(image)
        if upright.mode not in _PNG_MODES:
            upright = _with_8_bits(upright).convert("RGBA" if upright.has_transparency_data else "RGB")
        upright.save(file, "PNG", compress_level=1)
    except Malformed:
        raise
    except (OSError, ValueError, SystemError, AssertionError) as error:  # the last is PIL's for a closed file
        raise Malformed(f"a picture is broken: {error}") from None
    return file.getvalue()


@functools.lru_cache(_FILES_REMEMBERED)
def _check(content: bytes) -> PictureFile:
    import PIL.Image  # noqa: PLC0415

    if len(content) > PICTURE_BYTES:
        raise Malformed(f"a picture's file is larger than the limit of {PICTURE_BYTES // 2**20} MiB")
    try:
        with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
            image = _open(content)
        width, height = image.size
        check_size(image.size)
        if getattr(image, "is_animated", False) and image.format != "MPO":  # a camera's JPEG with a preview
            raise Malformed("a picture has several frames, and video is not supported")
        image.draft(None, (1, 1))  # a JPEG is read to its end all the same, and several times as quickly
        image.load()
        _with_8_bits(image)  # which refuses some values
        if image.format != "TIFF" and image.getexif().get(_ORIENTATION) in _TURNED_SIDEWAYS:  # PIL turns a TIFF itself
            return PictureFile(_key_of(content), (height, width), content)
    except Malformed:
        raise
    except PIL.Image.DecompressionBombError:
        raise Malformed(f"a picture has more than the limit of {PICTURE_PIXELS:,} pixels") from None
    except PIL.UnidentifiedImageError:
        raise Malformed(f"a picture is broken, or is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # PIL's decoders raise many kinds
        raise Malformed(f"a picture is broken: {error}") from None
    return PictureFile(_key_of(content), (width, height), content)


def check_size(size: tuple[int, int]) -> None:
    width, height = size
    if width * height == 0:
        raise Malformed(f"a picture of {width} x {height} is empty")
    if width * height > PICTURE_PIXELS:
        raise Malformed(f"a picture of {width} x {height} has more than the limit of {PICTURE_PIXELS:,} pixels")
