"""Pictures as people save them reach the model as a viewer shows them, and none is lost or doubled without a word."""

import base64
import functools
import io
import pickle
import socket

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from spmd_rl import GRPOConfig, UsageError
from spmd_rl.config import ModelConfig
from spmd_rl.data import dataset as dataset_module
from spmd_rl.data.examples import load_examples
from spmd_rl.data.picture_files import read_picture
from spmd_rl.data.picture_marks import fields_for_users, mark_of
from spmd_rl.data.picture_processor import PictureProcessor
from spmd_rl.data.prompts import load_prompts
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.model.families import find_model

from support.seeing import noise, write_seeing_model

PICTURE = noise(1, 40, 24)
GREYS = np.random.default_rng(0).integers(0, 256, (24, 40), np.uint8)
INK = GREYS > 128


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "a"}]}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def write(name="qwen3-vl"):
        return find_model(ModelConfig(str(write_seeing_model(name, tmp_path_factory.mktemp("seeing")))))

    return write


@pytest.fixture(scope="module")
def load(model):
    tokenizer = Tokenizer(model())

    def load_rows(rows, loader=load_prompts, **options):
        return loader(GRPOConfig(data={"train": rows, **options}).data, tokenizer, 900)

    return load_rows


def black_on_nothing(mode):
    pixels = np.zeros((*INK.shape, len(mode)), np.uint8)
    pixels[..., -1] = INK * 255
    return Image.frombytes(mode, INK.shape[::-1], pixels.tobytes())


def black_palette():
    image = Image.frombytes("P", INK.shape[::-1], INK.astype(np.uint8).tobytes())
    image.putpalette([0] * 6)
    return file_of(image, transparency=0)


ON_WHITE = np.where(INK, 0, 255).astype(np.uint8)
SAVED = {
    "16 bits": (file_of(Image.fromarray(GREYS.astype(np.uint16) * 257)), GREYS),
    "32 bits in memory": (Image.fromarray(GREYS.astype(np.int32) * 257), GREYS),
    "floats": (file_of(Image.fromarray(GREYS.astype(np.float32) / 255), "TIFF"), GREYS),
    "RGBA": (file_of(black_on_nothing("RGBA")), ON_WHITE),
    "LA": (file_of(black_on_nothing("LA")), ON_WHITE),
    "palette": (black_palette(), ON_WHITE),
    "CMYK": (file_of(Image.fromarray(GREYS).convert("CMYK"), "TIFF"), GREYS),
    "one bit": (file_of(Image.fromarray(~INK)), ON_WHITE),
}


@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl", "gemma3"])
def test_deep_greys_and_transparency_look_as_in_a_viewer(model, name):
    processor = PictureProcessor(model(name))
    for kind, (saved, wanted) in SAVED.items():
        found = processor.pixels(processor.prepare(saved))["pixel_values"]
        plain = processor.pixels(processor.prepare(Image.fromarray(wanted).convert("RGB")))["pixel_values"]
        assert torch.equal(found, plain), kind


@pytest.mark.parametrize("kind", SAVED)
def test_users_code_gets_that_picture_too_in_rgb(kind):
    saved, wanted = SAVED[kind]
    file = read_picture(saved)
    (received,) = pickle.loads(pickle.dumps(fields_for_users([file], (file,))))
    assert received.mode == "RGB"
    assert np.array_equal(received, np.stack([wanted] * 3, 2))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": file_of(Image.fromarray(GREYS.astype(np.float32) - 99), "TIFF")}, "values from -99"),
        ({"question": "a" + mark_of(read_picture(PICTURE))}, "reserved for pictures"),
        ({"prompt": asking({"type": "text", "text": "b", "image": "a.png"})}, "`image` in a part of text"),
        ({"image": PICTURE, "rejected_images": ["b.png"]}, "`rejected_images` is not supported"),
        ({"prompt": asking(*[{"type": "image", "index": at} for at in (1, 0)]), "images": [PICTURE] * 2}, "`index`"),
    ],
    ids=["negative", "forged", "in text", "rejected", "index"],
)
@pytest.mark.parametrize("loader", [load_prompts, load_examples])
def test_what_the_model_would_not_see_is_refused(load, loader, row, cause):
    with pytest.raises(UsageError, match=f"row 1: .*{cause}"):
        load([{"question": "a", "answer": "b"} | row], loader)


def test_further_forms_give_the_picture_once(load, tmp_path):
    content = file_of(PICTURE)
    (tmp_path / "a.png").write_bytes(content)
    bare = base64.b64encode(content).decode()
    rows = [
        {"question": "a", "image": content},
        {"question": "a", "image": tmp_path / "a.png"},
        {"question": "a", "image": bare},
        {"prompt": asking({"type": "image", "base64": bare})},
        {"prompt": asking({"type": "image", "image": "", "text": ""}), "images": [content]},
        {"prompt": asking({"type": "image", "image": content}), "images": [str(tmp_path / "a.png")]},
    ]
    plain, *others = load(rows)
    assert [prompt.ids.tolist() for prompt in others] == [plain.ids.tolist()] * 5


def test_a_warning_names_what_is_not_used(load):
    rows = [{"question": "a", "file_name": "a.png"}, {"question": "a", "image": {"image": PICTURE, "max_pixels": 64}}]
    unseen, sized = load(rows).altered
    assert "--data.columns images=file_name" in unseen
    assert "`max_pixels`" in sized


def test_an_opened_picture_is_not_decoded_and_has_one_key_with_or_without_forks(load, monkeypatch):
    contents = [file_of(PICTURE, "MPO", save_all=True, append_images=[PICTURE]), file_of(PICTURE, "JPEG")]
    opened = [Image.open(io.BytesIO(content)) for content in contents]
    monkeypatch.setattr(dataset_module, "_CHUNKS_WITHOUT_FORKS", 0)
    (prompt,) = load([{"question": "a", "images": opened}])
    assert [picture.source.read() for picture in prompt.pictures] == contents
    assert all(image.tile for image in opened)
    assert pickle.loads(pickle.dumps(opened[1])).tobytes() == Image.open(io.BytesIO(contents[1])).tobytes()


def test_an_opened_picture_is_not_mistaken_for_a_later_file_of_its_name(tmp_path):
    PICTURE.save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as opened:
        (tmp_path / "a.png").unlink()
        noise(2).save(tmp_path / "a.png")
        assert read_picture(opened).read() == file_of(PICTURE)


def test_a_saved_dataset_is_read_without_a_second_copy(load, tmp_path):
    datasets.Dataset.from_list([{"question": "a", "images": [PICTURE]}]).save_to_disk(tmp_path / "saved")
    files = sorted(tmp_path.rglob("*"))
    own = datasets.load_from_disk(tmp_path / "saved")
    for rows in (str(tmp_path / "saved"), own):
        (prompt,) = load(rows)
        assert prompt.pictures[0].source.read() == file_of(PICTURE)
    assert sorted(tmp_path.rglob("*")) == files
    assert own[0]["images"][0].size == PICTURE.size


def test_datasets_fetches_nothing_for_a_transform_or_an_unused_column(load):
    def stored(picture):
        return datasets.Dataset.from_list([{"question": "a", "image": picture}]).cast_column("image", datasets.Image())

    def turn(rows):
        return rows | {"image": [image.rotate(90, expand=True) for image in rows["image"]]}

    (prompt,) = load(stored(PICTURE).with_transform(turn))
    assert prompt.pictures[0].source.size == (24, 40)
    with socket.create_server(("127.0.0.1", 0)) as server:
        remote = stored(f"http://127.0.0.1:{server.getsockname()[1]}/a.png")
        with pytest.raises(UsageError, match=r"row 1: .*nothing is fetched"):
            load(remote.with_transform(turn))
        assert not load(remote, columns=["unused=image"]).has_pictures
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
