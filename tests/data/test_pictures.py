"""Rows with pictures give the ids and the pixels of transformers' processor, or are refused with their place."""

import base64
import functools
import io
import json
import pickle
import shutil
import socket

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings, strategies
from PIL import Image
from transformers import AutoProcessor

from spmd_rl import GRPO, SFT, Distill, GRPOConfig, UsageError
from spmd_rl.batch import FIRST_PICTURE_ID, Batch
from spmd_rl.config import ModelConfig
from spmd_rl.data import picture_files
from spmd_rl.data.examples import load_examples
from spmd_rl.data.picture_processor import PictureProcessor
from spmd_rl.data.prompts import load_prompts
from spmd_rl.data.tasks import circles
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.errors import RunError
from spmd_rl.losses.reference_sums import ReferenceSums
from spmd_rl.model.families import find_model

from support import runs, tiny
from support.seeing import noise, write_seeing_model

PROCESSORS = ("smolvlm", "qwen3-vl", "gemma3", "gemma4")  # the other families have one of these
FIRST, SECOND = noise(1, 40, 24), noise(2, 20, 50)
IMAGE = {"type": "image"}


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def url_of(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


class Seeing:
    def __init__(self, folder):
        self.folder = folder
        self.model = find_model(ModelConfig(str(folder)))
        self.tokenizer = Tokenizer(self.model)
        self.ours = PictureProcessor(self.model)
        self.theirs = AutoProcessor.from_pretrained(folder)

    def data(self, rows, **options):
        return GRPOConfig(data={"train": rows, **options}).data

    def prompts(self, rows, limit=900, **options):
        return load_prompts(self.data(rows, **options), self.tokenizer, limit)

    def examples(self, rows, pairs=False):
        return load_examples(self.data(rows), self.tokenizer, 900, pairs)

    def assert_as_processor(self, ids, pictures, messages, images, opens=True, **keywords):
        rendered = self.theirs.apply_chat_template(messages, add_generation_prompt=opens)
        wanted = self.theirs(text=rendered, images=images, add_special_tokens=False, return_tensors="pt", **keywords)
        is_picture = ids >= FIRST_PICTURE_ID
        filled = np.where(is_picture, self.model.whole_config.image_token_id, ids)
        assert filled.tolist() == wanted["input_ids"][0].tolist()
        assert ids[is_picture].tolist() == [each for picture in pictures for each in picture.ids.tolist()]
        pixels = torch.cat([self.ours.pixels(picture)["pixel_values"].flatten() for picture in pictures])
        torch.testing.assert_close(pixels, wanted["pixel_values"].flatten(), atol=0, rtol=0)
        if "image_grid_thw" in wanted:
            assert [list(picture.grid) for picture in pictures] == (wanted["image_grid_thw"][:, 1:] // 2).tolist()


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return functools.cache(lambda name="qwen3-vl": Seeing(write_seeing_model(name, tmp_path_factory.mktemp("seeing"))))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pictures").mkdir()
    FIRST.save(tmp_path / "pictures" / "first.png")
    SECOND.save(tmp_path / "pictures" / "second.png")
    return tmp_path


def write_parquet(folder, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    return str(folder / "rows.parquet")


def write_csv(folder):
    (folder / "rows.csv").write_text(f'question,images\na <image> b<image>,"{PATHS}"\n')
    return str(folder / "rows.csv")


def in_file(folder, row):
    return tiny.write_rows(folder / "rows.jsonl", [row])


PATHS = ["pictures/first.png", "pictures/second.png"]
URLS = [url_of(file_of(FIRST)), url_of(file_of(SECOND))]
STORED = [{"bytes": file_of(image), "path": "elsewhere.png"} for image in (FIRST, SECOND)]
ASKED = [user(text("a "), IMAGE, text(" b"), IMAGE)]
MARKED = [{"role": "user", "content": "a <image> b<image>"}]


def with_parts(first, second):
    return [user(text("a "), first, text(" b"), second)]


FORMS = {
    "TRL": lambda _: [{"prompt": ASKED, "images": [FIRST, SECOND]}],
    "TRL in parts": lambda _: [{"prompt": with_parts(IMAGE | {"image": FIRST}, IMAGE | {"image": SECOND})}],
    "TRL in a Dataset": lambda _: datasets.Dataset.from_list([{"prompt": ASKED, "images": [FIRST, SECOND]}]),
    "only opened": lambda folder: [{"prompt": ASKED, "images": [Image.open(folder / path) for path in PATHS]}],
    "verl": lambda folder: write_parquet(folder, [{"prompt": MARKED, "images": STORED}]),
    "plain bytes": lambda folder: write_parquet(folder, [{"prompt": MARKED, "images": [x["bytes"] for x in STORED]}]),
    "verl by file URL": lambda folder: [
        {"prompt": MARKED, "images": [{"image": f"file://{folder / path}"} for path in PATHS]}
    ],
    "ShareGPT": lambda folder: in_file(
        folder, {"conversations": [{"from": "human", "value": "a <image> b<image>"}], "images": PATHS}
    ),
    "OpenAI": lambda folder: in_file(
        folder, {"messages": with_parts(*[{"type": "image_url", "image_url": {"url": url}} for url in URLS])}
    ),
    "Responses": lambda folder: in_file(
        folder,
        {"responses_create_params": {"input": with_parts(*[{"type": "input_image", "image_url": x} for x in URLS])}},
    ),
    "a part and a column": lambda folder: in_file(
        folder, {"prompt": with_parts(IMAGE | {"path": PATHS[0]}, IMAGE), "image": URLS[1]}
    ),
    "CSV": write_csv,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_row_gives_what_the_processor_does(seeing, folder, form):
    (prompt,) = seeing().prompts(FORMS[form](folder))
    seeing().assert_as_processor(prompt.ids, prompt.pictures, ASKED, [FIRST, SECOND])


@pytest.mark.parametrize("name", PROCESSORS)
def test_without_marks_pictures_open_the_first_question_and_a_row_may_have_none(seeing, name):
    rows = [{"question": "so?", "images": [FIRST, SECOND]}, {"question": "so?", "images": []}]
    pictured, plain = seeing(name).prompts(rows, system_prompt="be")
    messages = [{"role": "system", "content": "be"}, user(IMAGE, IMAGE, text("so?"))]
    seeing(name).assert_as_processor(pictured.ids, pictured.pictures, messages, [FIRST, SECOND])
    assert (plain.pictures, plain.ids.max() < FIRST_PICTURE_ID) == ((), True)


@pytest.mark.parametrize("name", PROCESSORS)
@settings(max_examples=15)
@given(strategies.integers(2, 150), strategies.integers(2, 150))
def test_the_tokens_of_any_size_are_the_processors(seeing, name, width, height):
    image = noise(0, width, height)
    (prompt,) = seeing(name).prompts([{"question": "a", "image": image}])
    seeing(name).assert_as_processor(prompt.ids, prompt.pictures, [user(IMAGE, text("a"))], [image])


@pytest.mark.parametrize(
    ("name", "max_pixels", "size", "tokens"),
    [("qwen3-vl", 600, {"shortest_edge": 256, "longest_edge": 600}, 6), ("smolvlm", 300, {"longest_edge": 16}, 4)],
)
def test_max_pixels_goes_to_the_processor(seeing, name, max_pixels, size, tokens):
    model = seeing(name)
    rows = [{"question": "a", "image": FIRST}]
    (prompt,) = load_prompts(model.data(rows), Tokenizer(model.model, max_pixels=max_pixels), 900)
    model.assert_as_processor(prompt.ids, prompt.pictures, [user(IMAGE, text("a"))], [FIRST], size=size)
    assert prompt.pictures[0].tokens == tokens
    assert set(prompt.pictures[0].ids).isdisjoint(model.prompts(rows)[0].ids)


def test_max_pixels_chooses_the_largest_budget_of_tokens_within_it(seeing):
    model = seeing("gemma4")
    rows = [{"question": "a", "image": FIRST}]
    (prompt,) = load_prompts(model.data(rows), Tokenizer(model.model, max_pixels=279 * 6 * 6), 900)
    model.assert_as_processor(prompt.ids, prompt.pictures, [user(IMAGE, text("a"))], [FIRST], max_soft_tokens=140)


@pytest.mark.parametrize(("name", "least"), [("qwen3-vl", 64), ("smolvlm", 256), ("gemma3", 1024), ("gemma4", 2520)])
def test_max_pixels_below_what_a_model_takes_is_refused(seeing, name, least):
    with pytest.raises(UsageError, match=f"--data.max-pixels {least - 1}: .* at least {least} pixels"):
        Tokenizer(seeing(name).model, max_pixels=least - 1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_is_turned_upright(seeing, kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = file_of(FIRST, kind, exif=exif)
    upright = datasets.Image().decode_example({"bytes": content, "path": None})
    assert upright.size == (24, 40)
    (prompt,) = seeing().prompts([{"question": "a", "image": content}])
    seeing().assert_as_processor(prompt.ids, prompt.pictures, [user(IMAGE, text("a"))], [upright])


@pytest.mark.parametrize("name", PROCESSORS)
def test_only_the_replies_of_a_chat_with_pictures_are_trained(seeing, name):
    chat = [user(IMAGE, text("a")), {"role": "assistant", "content": "it is"}]
    chat += [user(text("and"), IMAGE), {"role": "assistant", "content": "so"}]
    (example,) = seeing(name).examples([{"messages": chat, "images": [FIRST, SECOND]}])
    (sequence,) = example.sequences
    seeing(name).assert_as_processor(sequence.tokens, sequence.pictures, chat, [FIRST, SECOND], opens=False)
    trained = seeing(name).theirs.tokenizer.decode(sequence.tokens[sequence.trained])
    assert trained == "it is<|im_end|>so<|im_end|>"


def test_raw_text_gets_its_picture_without_a_template(seeing):
    (example,) = seeing().examples([{"prompt": "a <image>b", "completion": " c", "image": FIRST}])
    (sequence,) = example.sequences
    shown = seeing().tokenizer.decode(sequence.tokens.tolist(), special=True)
    assert shown == "<s>a <|vision_start|><15 picture tokens><|vision_end|>b c</s>"
    assert sequence.trained.sum() == 3


def test_a_template_that_takes_only_parts_gets_only_parts(seeing, tmp_path):
    parts = "{% for p in m.content %}{% if p.type == 'image' %}<image>{% else %}{{ p.text }}{% endif %}{% endfor %}"
    (tmp_path / "t.jinja").write_text(tiny.CHATML.replace("{{ m.content }}", parts))
    model = seeing("smolvlm")
    tokenizer = Tokenizer(find_model(ModelConfig(str(model.folder), chat_template=str(tmp_path / "t.jinja"))))
    rows = [{"question": "so", "image": FIRST}, {"question": "so"}]
    for found, wanted in zip(load_prompts(model.data(rows), tokenizer, 900), model.prompts(rows), strict=True):
        assert found.ids.tolist() == wanted.ids.tolist()


def test_equal_text_with_different_pictures_shares_no_ids_no_sum_and_no_fingerprint(seeing, folder):
    images = [noise(seed) for seed in (3, 4)]
    rows = [{"question": "a", "chosen": "b", "rejected": "c", "image": image} for image in images]
    first, second = (example.sequences for example in seeing().examples(rows, pairs=True))
    assert len(first[0].tokens) == len(second[0].tokens)
    assert set(first[0].pictures[0].ids).isdisjoint(second[0].tokens)
    sums = ReferenceSums()
    sums.add(Batch(first), torch.zeros(Batch(first).token_count))
    assert (sums.knows(Batch(first)), sums.knows(Batch(second))) == (True, False)

    fingerprints = [seeing().prompts([row]).fingerprint for row in (*rows, rows[0] | {"image": noise(3)})]
    assert fingerprints[0] == fingerprints[2] != fingerprints[1]
    by_path = in_file(folder, {"question": "a", "image": PATHS[0]})
    before = seeing().prompts(by_path)
    moved = shutil.copytree(folder, folder.with_name(f"{folder.name}-moved"))
    assert seeing().prompts(str(moved / "rows.jsonl")).fingerprint == before.fingerprint
    noise(5, *FIRST.size).save(folder / PATHS[0])
    assert seeing().prompts(by_path).fingerprint != before.fingerprint
    with pytest.raises(RunError, match=r"first\.png has changed since the run began"):
        seeing().ours.pixels(before[0].pictures[0])


def test_rows_of_text_have_the_fingerprint_that_they_have_for_a_model_of_text(seeing, folder_with):
    rows = [{"question": "a", "image": "python:3.12", "images": None}]
    blind = load_prompts(seeing().data(rows), folder_with(tiny.CHATML)[1], 900)
    assert seeing().prompts(rows).fingerprint == blind.fingerprint


@pytest.mark.parametrize("cell", [{"image": "123"}, {"image": 123}, {"figure": "plot.png"}])
def test_a_column_that_may_stand_for_a_picture_gets_a_warning(seeing, cell):
    (note,) = seeing().prompts([{"question": "a"} | cell]).altered
    assert note.startswith(f"`{next(iter(cell))}` ") and "shown" in note


def test_a_loaded_row_holds_no_pixels_and_leaves_the_callers_images_unread(seeing, tmp_path):
    noise(6, 300, 300).save(tmp_path / "large.png")
    opened = Image.open(tmp_path / "large.png")
    rows = [
        {"question": "a", "image": opened},
        {"prompt": [user({"type": "image_url", "image_url": url_of(file_of(noise(7, 300, 300)))})]},
    ]
    assert max(len(pickle.dumps(prompt)) for prompt in seeing().prompts(rows)) < 2000
    assert opened.tile


ANIMATION = file_of(FIRST, "GIF", save_all=True, append_images=[noise(9, *FIRST.size)])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "pictures/none.png"}, "there is no picture .*pictures/none.png"),
        ({"image": "pictures"}, "there is no picture"),
        ({"image": url_of(b"not a picture")}, "is broken"),
        ({"image": url_of(file_of(FIRST)[:-600])}, "is broken"),
        ({"image": url_of(file_of(noise(0, 99, 99), "JPEG")[:-600])}, "is broken"),
        ({"image": "data:image/png;base64,a"}, "not valid base64"),
        ({"image": url_of(ANIMATION)}, "video is not supported"),
        ({"image": url_of(file_of(Image.new("1", (8193, 8192))))}, "8193 x 8192 has more than the limit of 67,108,864"),
        ({"image": url_of(file_of(Image.new("1", (500, 2))))}, "processor refuses a picture of 500 x 2"),
        ({"images": [7, 8]}, "must be a PIL image"),
        ({"question": "<image><image>", "images": PATHS[:1]}, r"2 mark\(s\).* has 1"),
        ({"question": "<image>", "images": PATHS}, r"1 mark\(s\).* has 2"),
        ({"question": "<image>"}, r"1 mark\(s\).* has 0"),
        ({"prompt": [user(IMAGE)]}, r"1 mark\(s\).* has 0"),
        ({"image": PATHS[0], "images": PATHS}, "both `image` and `images`"),
        ({"prompt": [user(text("a")), {"role": "assistant", "content": [IMAGE]}, user(text("b"))]}, "the assistant"),
        ({"image": PATHS[0], "video": "a.mp4"}, "`video` is not supported"),
        ({"audio": "a.wav"}, "`audio` is not supported"),
        ({"prompt": [user({"type": "video", "video": "a.mp4"})]}, "type `video`"),
        ({"prompt": [user({"type": "input_audio", "input_audio": {}})]}, "type `input_audio`"),
        ({"decoded_image": URLS[0]}, "`decoded_image` is not supported.*--data.columns images=COLUMN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_refused_with_its_line(seeing, folder, row, cause):
    rows = tiny.write_rows(folder / "rows.jsonl", [{"question": "a", "image": PATHS[0]}, {"question": "a"} | row])
    with pytest.raises(UsageError, match=f"rows.jsonl, line 2: .*{cause}"):
        seeing().prompts(rows)


def test_a_file_past_the_limit_is_refused(seeing, folder):
    with (folder / PATHS[0]).open("ab") as file:
        file.truncate(picture_files.PICTURE_BYTES + 1)
    with pytest.raises(UsageError, match=r"line 1: .*larger than the limit of 64 MiB"):
        seeing().prompts(in_file(folder, {"question": "a", "image": PATHS[0]}))


def test_nothing_is_fetched(seeing):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        stored = datasets.Dataset.from_list([{"question": "a", "image": url}]).cast_column("image", datasets.Image())
        in_part = [{"prompt": [user({"type": "image_url", "image_url": {"url": url}})]}]
        for rows in ([{"question": "a", "images": [url]}], in_part, stored):
            with pytest.raises(UsageError, match=r"row 1: .*network address, and nothing is fetched"):
                seeing().prompts(rows)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_notes_beside_a_picture_pass_and_another_column_can_be_named(seeing):
    row = {"question": "<image>a", "figure": FIRST, "image_id": 7, "file_name": "7.png"}
    (prompt,) = seeing().prompts([row], columns=["image=figure"])
    assert len(prompt.pictures) == 1


def test_text_that_only_speaks_of_a_mark_is_kept_with_a_warning(seeing):
    rows = seeing().prompts([{"question": "what is the <image> of svg?"}])
    assert rows.altered == {"the text has <image>, and the row has no picture": 1}


def test_a_row_whose_pictures_are_too_long_is_dropped(seeing):
    rows = seeing().prompts([{"question": "a", "image": noise(0, 16, 16)}, {"question": "a", "image": FIRST}], 35)
    assert (len(rows), rows.dropped.total()) == (1, 1)


def dry_run(algorithm, options):
    algorithm.train(algorithm.options([*runs.spelled(options), "--dry-run"]))


@pytest.mark.parametrize("algorithm", [GRPO, SFT])
def test_a_dry_run_counts_picture_tokens(seeing, folder, capsys, algorithm):
    rows = [{"question": "a", "answer": "1", "images": paths} for paths in (PATHS, PATHS[:1], [])]
    dry_run(algorithm, {"model.name": seeing().folder, "data.train": tiny.write_rows(folder / "rows.jsonl", rows)})
    shown = capsys.readouterr().out
    assert "3 pictures in 2 of them, with 42 picture tokens, up to 27 in a row" in shown  # 5 x 3, and 2 x 6
    assert "27 of them for pictures of 40 x 24, 20 x 50" in shown
    assert "<|vision_start|><15 picture tokens><|vision_end|>" in shown


def test_every_model_of_a_run_must_see_the_pictures(seeing, folder, checkpoint):
    rows = in_file(folder, {"question": "a", "answer": "1", "image": PATHS[0]})
    with pytest.raises(UsageError, match="line 1: `image` is not supported"):
        dry_run(GRPO, {"model.name": checkpoint("qwen3"), "data.train": rows})
    with pytest.raises(UsageError, match=r"--data.max-pixels is for pictures, but .* takes only text"):
        dry_run(GRPO, {"model.name": checkpoint("qwen3"), "data.train": rows, "data.max-pixels": 999})

    teacher = shutil.copytree(seeing().folder, folder / "teacher")
    options = {"model.name": seeing().folder, "data.train": rows, "teacher.name": teacher}
    stored = json.loads((teacher / "processor_config.json").read_text())
    stored["image_processor"]["size"]["longest_edge"] = 999
    (teacher / "processor_config.json").write_text(json.dumps(stored))
    with pytest.raises(UsageError, match=r"line 1: .*\(--teacher.name\) prepares pictures differently"):
        dry_run(Distill, options)
    (teacher / "processor_config.json").unlink()
    with pytest.raises(UsageError, match=r"line 1: .*\(--teacher.name\) takes only text"):
        dry_run(Distill, options)


def test_the_circles_are_as_many_as_the_answer_and_none_held_out_is_trained():
    from scipy import ndimage

    training, held_out = ([row["images"][0]["bytes"] for row in circles(each)] for each in (False, True))
    assert len({*training, *held_out}) == len(training) + len(held_out)
    for row in circles(False) + circles(True):
        pixels = np.asarray(Image.open(io.BytesIO(row["images"][0]["bytes"])))
        assert ndimage.label((pixels != 255).any(2))[1] == int(row["answer"])
