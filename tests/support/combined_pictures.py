"""What the test of combinations needs for a case with pictures: its rows, its models, and transformers' scores."""

import base64
import functools
import io
import shutil

import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, PreTrainedTokenizerFast

from support import tiny
from support.features import WITH_A_TOWER
from support.picture_code import encoded
from support.seeing import Pixels, noise, write_seeing_model


def with_pictures(prompt, number):
    """One, two or no pictures, as OpenAI's messages have them, which an agent can send on."""
    (message,) = prompt
    images = [noise(2 * number + place, 16 + 8 * place, 24) for place in range((number + 1) % 3)]
    parts = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(each)}"}} for each in images]
    return [message | {"content": [*parts, {"type": "text", "text": message["content"]}]}]


def checkpoints(family, folder):
    """Stands in for the fixture `checkpoint`. All models read pictures as the policy does, with other weights."""

    @functools.cache
    def checkpoint(name):
        changes = {}
        if name != family:
            changes["intermediate_size"] = {"llama3": 64, "qwen2": 32}[name]
        return write_seeing_model(WITH_A_TOWER[family], folder / "models" / name, **changes)

    return checkpoint


def write_reward_model(folder, splits_context=False):
    """Qwen3.5's delta nets cannot split a context, so Qwen3-VL stands in there."""
    name, family = ("qwen3-vl", "Qwen3VL") if splits_context else ("qwen3.5", "Qwen3_5")
    write_seeing_model(name, folder)
    width = AutoConfig.from_pretrained(folder).text_config.hidden_size
    file = folder / "model.safetensors"
    save_file(load_file(file) | {"score.weight": torch.randn(1, width) / 10}, file, {"format": "pt"})
    tiny.edit_config(folder, architectures=[f"{family}ForSequenceClassification"], id2label={"0": "LABEL_0"})
    return folder


def _load(folder):
    pixels = Pixels(folder)
    if pixels.model.config.model_type == "qwen3_5":  # its tokenizer's class drops our spaces
        pixels.processor.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    return pixels


def _inputs_of(pixels, messages, opens):
    images = []
    chat = []
    for message in messages:
        parts = message["content"]
        if isinstance(parts, list):
            urls = [part["image_url"]["url"] for part in parts[:-1]]
            images += [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
            parts = [{"type": "image"}] * len(urls) + parts[-1:]
        chat.append(message | {"content": parts})
    text = pixels.processor.apply_chat_template(chat, add_generation_prompt=opens)
    pixels.model.base_model.rope_deltas = None
    return pixels.processor(text=text, images=images or None, add_special_tokens=False, return_tensors="pt")


def reply_logprobs(folder, chats):
    """Those of each prompt's reply and of the token that ends it, from the pixels."""
    pixels = _load(folder)
    found = []
    for prompt, reply in chats:
        start = _inputs_of(pixels, prompt, opens=True).input_ids.shape[1]
        inputs = _inputs_of(pixels, prompt + reply, opens=False)
        logprobs = pixels.model(**inputs, use_cache=False).logits[0, start - 1 : -2].log_softmax(1)
        found.append(logprobs.gather(1, inputs.input_ids[0, start:-1, None])[:, 0])
    return torch.cat(found)


def reply_values(folder, start_model, chats, scratch):
    """For each chat, a scorer's values before each token of the reply, and at its end."""
    final = shutil.copytree(folder, scratch / "final")
    shutil.copy(start_model / "config.json", final)
    pixels = _load(final)
    head = load_file(final / "model.safetensors")["score.weight"][0].float()
    found = []
    for prompt, reply in chats:
        start = _inputs_of(pixels, prompt, opens=True).input_ids.shape[1]
        inputs = _inputs_of(pixels, prompt + reply, opens=False)
        values = (pixels.model.base_model(**inputs, use_cache=False).last_hidden_state[0] @ head).tolist()
        found.append([*values[start - 1 : -2], values[-1]])
    return found
