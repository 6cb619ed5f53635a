"""Small copies of the logged samples' pictures, in a run's folder, from which the report shows them."""

import io
from collections.abc import Iterable
from pathlib import Path

from spmd_rl.batch import Sequence
from spmd_rl.data.picture_files import decode_picture, with_8_bits
from spmd_rl.monitor.html.embedded_thumbnails import THUMBNAILS

_SIDE = 192  # in pixels, at most


def write_thumbnails(run: Path, sequences: Iterable[Sequence]) -> None:
    """Write one for each of these sequences' pictures that has none yet."""
    sources = {picture.source.key: picture.source for sequence in sequences for picture in sequence.pictures}
    for key, source in sources.items():
        file = run / THUMBNAILS / f"{key}.jpg"
        if not file.exists():
            file.parent.mkdir(exist_ok=True)
            partial = file.with_suffix(".partial")
            partial.write_bytes(_shrink(source.read()))
            partial.replace(file)


def _shrink(content: bytes) -> bytes:
    from PIL import Image  # noqa: PLC0415 - a run without pictures needs none

    image = with_8_bits(decode_picture(content, least_size=(_SIDE, _SIDE))).convert("RGBA")
    image.thumbnail((_SIDE, _SIDE))
    file = io.BytesIO()
    Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB").save(file, "JPEG")
    return file.getvalue()
