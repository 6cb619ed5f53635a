"""Small copies of the logged samples' pictures, in a run's folder, from which the report shows them."""

import io
from collections.abc import Iterable
from pathlib import Path

from spmd_rl.batch import Sequence
from spmd_rl.data.picture_files import decode_picture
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
    image = decode_picture(content, least_size=(_SIDE, _SIDE))
    image.thumbnail((_SIDE, _SIDE))
    file = io.BytesIO()
    image.save(file, "JPEG")
    return file.getvalue()
