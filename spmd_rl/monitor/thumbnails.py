"""Small copies of the logged samples' pictures, in a run's folder, from which the report shows them."""

import base64
import io
import re
from collections.abc import Iterable
from pathlib import Path

from spmd_rl.batch import Sequence
from spmd_rl.data.picture_files import decode_picture, with_8_bits

_FOLDER = "thumbnails"
_KEY = re.compile(r"[0-9a-f]{32}")
_SIDE = 192  # in pixels, at most
_PAGE_BYTES = 8 * 2**20  # of one run's thumbnails


def write_thumbnails(run: Path, sequences: Iterable[Sequence]) -> None:
    """Write one for each of these sequences' pictures that has none yet."""
    sources = {picture.source.key: picture.source for sequence in sequences for picture in sequence.pictures}
    for key, source in sources.items():
        file = run / _FOLDER / f"{key}.jpg"
        if not file.exists():
            file.parent.mkdir(exist_ok=True)
            partial = file.with_suffix(".partial")
            partial.write_bytes(_shrink(source.read()))
            partial.replace(file)


def read_thumbnails(run: Path, keys: Iterable[str]) -> dict[str, str]:
    """Return data URLs by key, for as many of the first keys as fit into a page."""
    urls = {}
    room = _PAGE_BYTES
    for key in dict.fromkeys(keys):
        file = run / _FOLDER / f"{key}.jpg"
        if _KEY.fullmatch(key) and file.is_file() and not file.is_symlink():
            room -= file.stat().st_size
            if room < 0:
                break
            urls[key] = f"data:image/jpeg;base64,{base64.b64encode(file.read_bytes()).decode()}"
    return urls


def _shrink(content: bytes) -> bytes:
    from PIL import Image  # noqa: PLC0415 - the report needs none

    image = with_8_bits(decode_picture(content, least_size=(_SIDE, _SIDE))).convert("RGBA")
    image.thumbnail((_SIDE, _SIDE))
    file = io.BytesIO()
    Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB").save(file, "JPEG")
    return file.getvalue()
