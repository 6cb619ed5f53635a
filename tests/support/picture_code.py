"""A tool, environments, agents and a reward that handle pictures, as a user would write them."""

import base64
import io

import numpy as np
from PIL import Image


def tile(shade):
    """A picture whose first pixel tells its shade."""
    pixels = np.random.default_rng(shade).integers(0, 256, (16, 24, 3), np.uint8)
    pixels[0, 0] = shade
    return Image.fromarray(pixels)


def shades_in(messages):
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    return [part["image"].getpixel((0, 0))[0] for part in parts if part["type"] == "image"]


def encoded(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def look(shade: int):
    """look."""
    return tile(shade)


def crop(shade: int):
    """crop."""
    return tile(9).crop((0, 0, shade, 1))


def describe(shade: int):
    """describe."""
    return {"found": [tile(shade)], "kind": "tile"}


def search(shade: int):
    """search."""
    return [{"type": "image", "url": "http://127.0.0.1:9/a.png"}]


class Gallery:
    """Begins with the row's picture, answers with one that depends on the reply, and rewards what it has shown."""

    def __init__(self, row):
        self.picture = row["image"]
        self.shown = []

    def start(self):
        return [{"role": "user", "content": [self.picture, "so?"]}]

    def step(self, message):
        if self.shown:
            return [], None, True
        self.shown.append(sum(message["content"].encode()) % 200)
        parts = [{"type": "text", "text": "now"}, {"type": "image", "image": tile(self.shown[0])}]
        return [{"role": "user", "content": parts}], None, False

    def close(self, messages):
        return float(shades_in(messages) == self.shown)


class Repeater:
    """Answers with whatever content the row names."""

    def __init__(self, row):
        self.content = row["content"]

    def step(self, message):
        return [{"role": "user", "content": self.content}], None, False


def _ask_by_chat(client, first, second):
    def turn(url):
        return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}

    asked = [turn(first)]
    reply = client.chat.completions.create(model="m", messages=asked, max_tokens=4).choices[0].message
    asked += [{"role": "assistant", "content": reply.content}, turn(second)]
    client.chat.completions.create(model="m", messages=asked, max_tokens=4)


def _ask_by_responses(client, first, second):
    def turn(url):
        return [{"role": "user", "content": [{"type": "input_image", "image_url": url, "detail": "auto"}]}]

    earlier = client.responses.create(model="m", input=turn(first), max_output_tokens=4)
    client.responses.create(model="m", input=turn(second), previous_response_id=earlier.id, max_output_tokens=4)


def _ask_by_messages(client, first, second):
    def turn(url):
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        if not url.startswith("data:"):
            source = {"type": "url", "url": url}
        return {"role": "user", "content": [{"type": "image", "source": source}]}

    reply = client.messages.create(model="m", messages=[turn(first)], max_tokens=4)
    asked = [turn(first), {"role": "assistant", "content": reply.content[0].text}, turn(second)]
    client.messages.create(model="m", messages=asked, max_tokens=4)


def viewer(row, base_url, api_key):
    """Shows the row's picture and then a second, by the row's API. It gets 0 for the expected refusal."""
    import anthropic
    import openai

    first = f"data:image/png;base64,{encoded(row['image'])}"
    second = row.get("second") or f"data:image/png;base64,{encoded(tile(77))}"
    try:
        if row["api"] == "messages":
            _ask_by_messages(anthropic.Anthropic(base_url=base_url, api_key=api_key), first, second)
        else:
            ask = {"chat": _ask_by_chat, "responses": _ask_by_responses}[row["api"]]
            ask(openai.OpenAI(base_url=base_url, api_key=api_key), first, second)
    except (openai.BadRequestError, anthropic.BadRequestError) as error:
        assert row["refusal"] in str(error)
        return 0.0
    return 1.0


def by_shade(prompts, completion_ids, images, shade, **_):
    """Checks that its pictures are the row's, and gives rewards that differ."""
    for prompt, pictures, own in zip(prompts, images, shade, strict=True):
        assert shades_in(prompt) == [picture.getpixel((0, 0))[0] for picture in pictures] == own
    return [sum(ids) % 5 / 4 for ids in completion_ids]


def by_shade_as_in_verl(solution_str, images, shade, **_):
    return float([picture.getpixel((0, 0))[0] for picture in images] == shade)


def shades_shown(prompts, completions, **_):
    return [float(len(shades_in(first + rest))) for first, rest in zip(prompts, completions, strict=True)]
