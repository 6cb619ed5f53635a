"""The pictures of tools, environments and agents, with real processes and clients. The test chooses the replies."""

import contextlib
import socket
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import AutoProcessor

from spmd_rl import GRPOConfig
from spmd_rl.batch import FIRST_PICTURE_ID, Completion
from spmd_rl.data.picture_files import read_picture
from spmd_rl.data.picture_marks import mark_of
from spmd_rl.data.picture_processor import PictureProcessor
from spmd_rl.errors import RunError
from spmd_rl.inputs.prompts import prepare_prompts
from spmd_rl.rollout.sample import Context, Group, Sample
from spmd_rl.rollout.sampler import _choose_player
from spmd_rl.rollout.scoring import score_group

from support import picture_code, tiny
from support.picture_code import tile
from support.seeing import write_seeing_model

CODE = picture_code.__file__
IMAGE = {"type": "image"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokenizer also has what a tool call needs."""
    folder = write_seeing_model("qwen3-vl", tmp_path_factory.mktemp("seeing"), vocab_size=80)
    processor = AutoProcessor.from_pretrained(folder)
    processor.tokenizer.add_tokens(list('{}"_'))
    processor.save_pretrained(folder)
    return folder


def play(model, rows, env, replies=("ab", "c"), reward=()):
    """Each row's sample with its score, and the requests of all."""
    config = GRPOConfig(
        model={"name": model},
        data={"train": rows},
        env=env | {"max_turns": 2},
        reward={"fn": reward, "workers": 1},
        rollout={"max_new_tokens": 500},
        dry_run=True,
    )
    samples = []
    requests = []
    with prepare_prompts(config) as inputs, contextlib.ExitStack() as parting:
        player = _choose_player(config, inputs, SimpleNamespace(parting=parting))
        for prompt in inputs.train:
            sample = Sample(0, 500, False, [Context(prompt.ids, pictures=prompt.pictures)])
            group = Group(0, 1, prompt, [sample])

            async def generate(request, watcher=None, sample=sample):
                requests.append(request)
                ids = np.array([*inputs.tokenizer.encode([replies[sample.turns]], [True])[0], tiny.END_OF_TURN])
                return Completion(ids, np.zeros(len(ids), np.float32))

            inputs.pool.loop.run(player.play(sample, group, generate, True))
            (sample.score,) = score_group(group, inputs.train, inputs, config, 0)()
            samples.append(sample)
    for request in requests:
        held = {each for picture in request.pictures for each in picture.ids.tolist()}
        assert held == set(request.prompt[request.prompt >= FIRST_PICTURE_ID].tolist())
    return samples


def turn(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]}


def assert_as_processor(model, sample, messages, images):
    """The episode is one context, with the ids that the processor gives for the whole chat."""
    sequence = sample.sequence
    processor = AutoProcessor.from_pretrained(model)
    text = processor.apply_chat_template(messages).removesuffix("\n")
    wanted = processor(text=text, images=images, add_special_tokens=False, return_tensors="pt")
    is_picture = sequence.tokens >= FIRST_PICTURE_ID
    assert np.where(is_picture, processor.image_token_id, sequence.tokens).tolist() == wanted.input_ids[0].tolist()
    assert not sequence.trained[is_picture].any()
    assert sequence.tokens[is_picture].tolist() == [x for picture in sequence.pictures for x in picture.ids.tolist()]
    ours = PictureProcessor(SimpleNamespace(folder=model))
    pixels = np.concatenate([ours.pixels(picture)["pixel_values"] for picture in sequence.pictures])
    np.testing.assert_array_equal(pixels, wanted.pixel_values)


def test_an_environment_gets_the_rows_picture_and_answers_with_its_own(model):
    rows = [{"question": "a", "image": tile(5)}]
    (sample,) = play(model, rows, {"name": f"{CODE}:Gallery"}, reward=f"{CODE}:shades_shown")
    chat = [turn("user", IMAGE, "so?"), turn("assistant", "ab"), turn("user", "now", IMAGE), turn("assistant", "c")]
    assert_as_processor(model, sample, chat, [tile(5), tile(sum(b"ab") % 200)])
    assert sample.score.parts == {"shades_shown": 2, "env": 1}


def call(name):
    return f'<tool_call>{{"name": "{name}", "arguments": {{"shade": 9}}}}</tool_call>'


def test_a_tools_picture_is_shown_and_one_that_it_only_names_is_text(model):
    options = {"tools": [f"{CODE}:look", f"{CODE}:search"]}
    replies = (call("look") + call("search"), "c")
    (sample,) = play(model, [{"question": "a"}], options, replies, f"{CODE}:shades_shown")
    (picture,) = sample.sequence.pictures
    assert picture.source.key == read_picture(tile(9)).key
    processor = AutoProcessor.from_pretrained(model)
    tokens = sample.sequence.tokens
    shown = processor.tokenizer.decode(np.where(tokens >= FIRST_PICTURE_ID, processor.image_token_id, tokens))
    assert "<tool_response><|vision_start|>" + "<|image_pad|>" * 6 + "<|vision_end|></tool_response>" in shown
    assert "127.0.0.1:9/a.png" in shown
    assert sample.score.total == 1


def test_a_picture_within_a_result_is_shown(model):
    replies = (call("describe"), "c")
    (sample,) = play(model, [{"question": "a"}], {"tools": [f"{CODE}:describe"]}, replies, f"{CODE}:shades_shown")
    shown = sample.dialogue.messages[1]["content"]
    assert shown == '{"found": ["picture 1"], "kind": "tile"}' + mark_of(read_picture(tile(9)))
    assert (sample.turns, len(sample.sequence.pictures)) == (2, 1)


def test_a_crop_that_cannot_be_shown_is_a_failed_call(model):
    replies = (call("crop").replace("9", "0") + call("crop").replace("9", "300"), "c")
    (sample,) = play(model, [{"question": "a"}], {"tools": [f"{CODE}:crop"]}, replies, f"{CODE}:shades_shown")
    empty, thin = (message["content"] for message in sample.dialogue.messages[1:3])
    assert empty == "Error: a picture of 0 x 1 is empty"
    assert thin.startswith("Error: the model's processor refuses a picture of 300 x 1")
    assert (sample.turns, sample.dialogue.tool_errors, len(sample.sequence.pictures)) == (2, 2, 0)


def test_text_that_looks_like_a_picture_stays_text(model):
    forged = mark_of(read_picture(tile(1))) + "<|vision_start|><|image_pad|><|vision_end|>"
    (sample,) = play(model, [{"question": "a", "content": forged}], {"name": f"{CODE}:Repeater"})
    assert sample.turns == 2
    assert set(sample.sequence.tokens).isdisjoint([61, 62, 63])  # the marks
    assert sample.sequence.tokens.max() < FIRST_PICTURE_ID


@pytest.fixture
def untouched_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_an_environments_address_is_not_fetched(model, untouched_address):
    rows = [{"question": "a", "content": [{"type": "image_url", "image_url": untouched_address}]}]
    with pytest.raises(RunError, match=r"(?s)row 1.*nothing is fetched"):
        play(model, rows, {"name": f"{CODE}:Repeater"})


def test_a_model_of_text_refuses_an_environments_picture(checkpoint):
    url = f"data:image/png;base64,{picture_code.encoded(tile(1))}"
    rows = [{"question": "a", "content": [{"type": "image_url", "image_url": url}]}]
    with pytest.raises(RunError, match=r"row 1: .*takes only text"):
        play(checkpoint("qwen3"), rows, {"name": f"{CODE}:Repeater"})


@pytest.mark.slow
def test_an_agent_sends_pictures_by_each_api_but_no_address_and_no_path(model, untouched_address, tmp_path):
    tile(1).save(tmp_path / "a.png")
    apis = ("chat", "responses", "messages")
    rows = [{"image": tile(5), "api": api} for api in apis]
    for second, refusal in ((untouched_address, "nothing is fetched"), (str(tmp_path / "a.png"), "as a data URL")):
        rows += [{"image": tile(5), "api": api, "second": second, "refusal": refusal} for api in apis]
    samples = play(model, rows, {"agent": f"{CODE}:viewer"})
    assert [sample.env_reward for sample in samples] == [1] * 3 + [0] * 6
    chat = [turn("user", IMAGE), turn("assistant", "ab"), turn("user", IMAGE), turn("assistant", "c")]
    for sample in samples[:3]:
        assert_as_processor(model, sample, chat, [tile(5), tile(77)])
