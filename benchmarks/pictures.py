"""What the workloads with pictures need: Qwen3.5 with its vision tower and processor, and files like photographs."""

import json
import math
from pathlib import Path

import numpy as np
from PIL import Image

_TOWER_SIZES = ("depth", "hidden_size", "intermediate_size", "num_heads")
TOWERS = {"qwen3.5-2b": (24, 1024, 4096, 16), "qwen3.5-tiny": (2, 32, 64, 2)}
_PATCH = 16  # pixels on a side; a token has 2 x 2 patches
MARKS = {  # the vocabulary's last tokens
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{% endfor %}"
)


def add_tower(folder: Path, shape: str) -> None:
    """Put the text model that `write_model` has described into the complete model, with a processor."""
    import transformers  # noqa: PLC0415 - the other workloads do without it

    text = json.loads((folder / "config.json").read_text())
    ids = {name: text["vocab_size"] - len(MARKS) + number for number, name in enumerate(MARKS)}
    tower = dict(zip(_TOWER_SIZES, TOWERS[shape], strict=True))
    tower |= {"patch_size": _PATCH, "num_position_embeddings": 2304, "out_hidden_size": text["hidden_size"]}
    config = {"model_type": "qwen3_5", "text_config": text, "vision_config": tower, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config | ids))

    file = folder / "words" / "tokenizer.json"
    words = json.loads(file.read_text())
    vocabulary = words["model"]["vocab"]
    for name, mark in MARKS.items():
        vocabulary[mark] = vocabulary.pop(f"w{ids[name]}")
    file.write_text(json.dumps(words))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "words")
    tokenizer.add_tokens(list(MARKS.values()), special_tokens=True)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder / "words")

    size = {"shortest_edge": 2**12, "longest_edge": 2**24}
    halves = [0.5] * 3
    images = transformers.Qwen2VLImageProcessor(patch_size=_PATCH, size=size, image_mean=halves, image_std=halves)
    videos = transformers.Qwen3VLVideoProcessor()
    transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=_TEMPLATE).save_pretrained(folder)


def write_picture(file: Path, tokens: int, seed: int) -> None:
    """Write a square JPEG of patches of colour with grain. Its side is a little off, so that it must be resized."""
    side = 2 * _PATCH * math.isqrt(tokens) + _PATCH // 2
    rng = np.random.default_rng(seed)
    colours = Image.fromarray(rng.integers(0, 240, (16, 16, 3), np.uint8)).resize(
        (side, side), Image.Resampling.BILINEAR
    )
    Image.fromarray(np.asarray(colours) + rng.integers(0, 16, (side, side, 1), np.uint8)).save(file, quality=90)
