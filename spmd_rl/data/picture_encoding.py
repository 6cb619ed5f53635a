"""From the marks in a rendered text to the ids of their pictures, and back to text."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable

from spmd_rl.batch import FIRST_PICTURE_ID, Picture
from spmd_rl.data.chat import Malformed
from spmd_rl.data.encoding import Encoded
from spmd_rl.data.picture_files import PictureFile
from spmd_rl.data.picture_marks import PICTURE_MARK
from spmd_rl.data.picture_processor import PictureProcessor
from spmd_rl.data.template import Template
from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import Pretrained


class PictureEncoder:
    """The part of a `Tokenizer` that knows of pictures. `readers` are the other models that read its ids."""

    def __init__(
        self, model: Pretrained, template: Template, max_pixels: int | None, readers: tuple[Pretrained, ...]
    ) -> None:
        self._model = model
        self._template = template
        self._max_pixels = max_pixels
        self._readers = readers
        if max_pixels is not None:
            try:
                self._processor.keywords(max_pixels)
            except Malformed as error:
                raise UsageError(f"--data.max-pixels is for pictures, but {error}") from None

    def check(self, file: PictureFile) -> None:
        self._processor.layout(file.size, self._max_pixels)

    def prepare(self, files: Iterable[PictureFile]) -> tuple[Picture, ...]:
        return tuple(self._processor.prepare(file, self._max_pixels) for file in files)

    def encode(self, text: str, encode_text: Callable[[str], Encoded], token_id: Callable[[str], int]) -> Encoded:
        """Encode a text with marks as the processor would. A picture's tokens all end where its mark does."""
        marks = list(PICTURE_MARK.finditer(text))
        if not marks:
            return encode_text(text)
        processor = self._processor
        placeholder = self._template.picture_placeholder or processor.mark
        if placeholder.count(processor.mark) != 1:
            raise Malformed(f"the chat template writes {placeholder!r:.80} for a picture, and not {processor.mark}")
        pictures = self.prepare(PictureFile(mark[1], (int(mark[2]), int(mark[3])), None) for mark in marks)

        expanded = ""
        starts = []  # of each picture's text within `expanded`
        stops = []
        position = 0
        for mark, picture in zip(marks, pictures, strict=True):
            expanded += text[position : mark.start()]
            starts.append(len(expanded))
            expanded += placeholder.replace(
                processor.mark, processor.layout(picture.source.size, self._max_pixels).text
            )
            stops.append(len(expanded))
            position = mark.end()
        encoded = encode_text(expanded + text[position:])

        filled_id = token_id(processor.filled_token)
        places = []
        for index, end in enumerate(encoded.ends):
            last = bisect.bisect_left(starts, end) - 1  # of the pictures that have begun
            if last >= 0:
                encoded.ends[index] = marks[last].end() + max(end - stops[last], 0)
                if end <= stops[last] and encoded.ids[index] == filled_id:  # elsewhere it is a token like any other
                    places.append(index)
        if len(places) != sum(picture.tokens for picture in pictures):
            raise Malformed(f"the tokenizer does not know {processor.filled_token}, which stands for a picture")
        ids = itertools.chain.from_iterable(picture.ids.tolist() for picture in pictures)
        for index, picture_id in zip(places, ids, strict=True):
            encoded.ids[index] = picture_id
        return encoded

    @functools.cached_property
    def _processor(self) -> PictureProcessor:
        for model in (self._model, *self._readers):
            if not model.sees_pictures:
                raise Malformed(f"{model.options.name} ({model.flag}) takes only text, and no picture")
        processor = PictureProcessor(self._model)
        for model in self._readers:
            if PictureProcessor(model).settings != processor.settings:
                raise Malformed(
                    f"{model.options.name} ({model.flag}) prepares pictures differently from the policy, "
                    "whose tokens it must read"
                )
        return processor


def decode_with_pictures(ids: Iterable[int], decode_text: Callable[[list[int]], str], shows_pictures: bool) -> str:
    """Decode ids of which some are pictures'. Each run of those is shown by its length, or else left out."""
    text = ""
    for is_picture, run in itertools.groupby(ids, lambda token: token >= FIRST_PICTURE_ID):
        tokens = list(run)
        if not is_picture:
            text += decode_text(tokens)
        elif shows_pictures:
            text += f"<{len(tokens)} picture tokens>"
    return text


def largest_text_id(ids: list[int]) -> int:
    largest = max(ids, default=0)
    if largest < FIRST_PICTURE_ID:
        return largest
    return max((token for token in ids if token < FIRST_PICTURE_ID), default=0)
