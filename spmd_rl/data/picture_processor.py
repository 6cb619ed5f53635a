"""The model's own processor: how many tokens a picture takes, which text surrounds them, and its pixels as tensors."""

import functools
import hashlib
import json
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from spmd_rl.batch import Picture
from spmd_rl.data.chat import Malformed, Value
from spmd_rl.data.picture_files import PictureFile, decode_picture, read_picture
from spmd_rl.errors import RunError, UsageError
from spmd_rl.model.pretrained import Pretrained

if TYPE_CHECKING:
    from torch import Tensor

_SIZES_CACHED = 4096
_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # that a processor with a budget takes
_OF_THE_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")  # among a processor's outputs


class RefusedShape(Malformed):
    """The processor takes no picture of this width and height."""


@dataclass(frozen=True)
class Layout:
    """What stands for a picture of one size in a prompt."""

    text: str  # in the place of the processor's `image_token`
    tokens: int  # those of them that the vision tower fills
    grid: tuple[int, int] | None


class PictureProcessor:
    """Wraps transformers' processor, which loads with the first picture."""

    def __init__(self, model: Pretrained) -> None:
        self._model = model
        self.layout = functools.lru_cache(_SIZES_CACHED)(self._find_layout)

    @functools.cached_property
    def _hf(self) -> Value:
        from transformers import AutoProcessor  # noqa: PLC0415 - it imports torchvision

        try:
            processor = AutoProcessor.from_pretrained(self._model.folder, trust_remote_code=False)
            if not hasattr(processor, "image_processor"):
                raise ValueError("it has no preprocessor_config.json")
        except Exception as error:
            raise UsageError(
                f"{self._model.flag}: cannot load the processor for pictures of {self._model.options.name}: {error}"
            ) from None
        return processor

    @property
    def mark(self) -> str:
        """The token that the processor expands."""
        return self._hf.image_token

    @functools.cached_property
    def filled_token(self) -> str:
        """The token in whose places the vision tower's embeddings go."""
        return getattr(self._hf.tokenizer, "image_token", None) or self.mark

    @functools.cached_property
    def settings(self) -> str:
        """All that decides what becomes of a picture, as text."""
        lengths = [getattr(self._hf, name, None) for name in ("image_seq_len", "image_seq_length")]
        return json.dumps([self._hf.image_processor.to_dict(), lengths], sort_keys=True, default=str)

    def prepare(self, source: Value, max_pixels: int | None = None) -> Picture:
        """Make a picture of a file, or of anything that `read_picture` takes. This decodes no checked file."""
        file = source if isinstance(source, PictureFile) else read_picture(source)
        layout = self.layout(file.size, max_pixels)
        digest = hashlib.sha256(f"{file.key} {max_pixels} {self.settings}".encode()).hexdigest()
        return Picture(digest, layout.tokens, file, layout.grid, max_pixels)

    def pixels(self, picture: Picture) -> dict[str, "Tensor"]:
        """Decode a picture, and return the vision tower's inputs for it."""
        image = decode_picture(picture.source.read())
        outputs = self._hf(text=self.mark, images=[image], return_tensors="pt", **self.keywords(picture.max_pixels))
        count = int((outputs["input_ids"] == self._hf.tokenizer.convert_tokens_to_ids(self.filled_token)).sum())
        if count != picture.tokens:
            raise RunError(
                f"the processor of {self._model.options.name} has made {count} tokens of a picture of "
                f"{image.width} x {image.height}, for which its prompt has {picture.tokens}"
            )
        return {name: tensor for name, tensor in outputs.items() if name not in _OF_THE_TEXT}

    def keywords(self, max_pixels: int | None) -> dict[str, Value]:
        """Translate --data.max-pixels for the processor. Raises `UsageError` if that cannot keep to it."""
        if max_pixels is None:
            return {}
        images = self._hf.image_processor
        keywords: dict[str, Value] = {}
        if self._has_grid:
            least = (images.patch_size * images.merge_size) ** 2
            fewest = min(images.size["shortest_edge"], max_pixels)
            keywords["size"] = {"shortest_edge": fewest, "longest_edge": max_pixels}
        elif self._has_tiles:
            tile = images.max_image_size["longest_edge"]
            least = tile**2
            keywords["size"] = {"longest_edge": min(math.isqrt(max_pixels) // tile * tile, images.size["longest_edge"])}
        elif self._has_budget:
            token_pixels = (images.patch_size * images.pooling_kernel_size) ** 2
            least = min(_TOKEN_BUDGETS) * token_pixels
            fitting = [budget for budget in _TOKEN_BUDGETS if budget * token_pixels <= max_pixels]
            keywords["max_soft_tokens"] = max(fitting, default=0)
        else:
            least = images.size["height"] * images.size["width"]
        if max_pixels < least:
            raise UsageError(
                f"--data.max-pixels {max_pixels}: {self._model.options.name} takes at least {least} pixels of a picture"
            )
        return keywords

    @property
    def _has_grid(self) -> bool:
        """Whether a picture keeps its shape, and has a token for each few patches, as with Qwen."""
        return hasattr(self._hf.image_processor, "merge_size")

    @property
    def _has_tiles(self) -> bool:
        """Whether a picture is cut into square tiles, as with SmolVLM."""
        return hasattr(self._hf.image_processor, "max_image_size")

    @property
    def _has_budget(self) -> bool:
        """Whether a picture keeps its shape, and is scaled up or down to a budget of tokens, as with Gemma 4."""
        return hasattr(self._hf.image_processor, "max_soft_tokens")

    def _find_layout(self, size: tuple[int, int], max_pixels: int | None) -> Layout:
        """Work it out from the size, which is far quicker than to process a picture. `pixels` checks the result."""
        width, height = size
        images = self._hf.image_processor
        keywords = self.keywords(max_pixels)
        grid = None
        outputs: dict[str, Value] = {"num_crops": [0]}  # for a processor that gives all pictures one size
        try:
            if self._has_grid:
                grid = self._find_grid(width, height, keywords.get("size", images.size))
                outputs = {"image_grid_thw": np.array([[1, grid[0] * images.merge_size, grid[1] * images.merge_size]])}
            elif self._has_tiles:
                _, rows, columns = images.get_number_of_image_patches(height, width, keywords)
                outputs = {"rows": [[rows]], "cols": [[columns]]}
            elif self._has_budget:
                counts = self._hf._get_num_multimodal_tokens([(height, width)], **keywords)
                outputs = {"num_soft_tokens_per_image": counts.num_image_tokens}
        except ValueError as error:
            raise RefusedShape(f"the model's processor refuses a picture of {width} x {height}: {error}") from None
        text = self._hf.replace_image_token(outputs, image_idx=0)
        return Layout(text, text.count(self.filled_token), grid)

    def _find_grid(self, width: int, height: int, limits: Value) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize  # noqa: PLC0415

        images = self._hf.image_processor
        side = images.patch_size * images.merge_size  # of a token, in pixels
        height, width = smart_resize(height, width, side, limits["shortest_edge"], limits["longest_edge"])
        return height // side, width // side
