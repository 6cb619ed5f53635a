"""Tiny models of every family that sees, each with transformers' real processor, and what transformers makes of pixels.

The tokenizer is that of `tiny`, with the family's marks as further tokens. The template is ChatML, with parts.
"""

import contextlib
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from spmd_rl.batch import Batch, Request, Sampling, Sequence
from spmd_rl.config import ModelConfig, OptimConfig, TrainConfig
from spmd_rl.data.picture_processor import PictureProcessor
from spmd_rl.model.families import find_model
from spmd_rl.model.tower import Tower

from support import tiny
from support.tiny import _COMMON, _GEMMA3, _GEMMA4, _GEMMA4S_EXPERTS, _GEMMA4S_TOWER, _QWEN35, _rope

_TEXT = _COMMON | {"hidden_size": 64, "intermediate_size": 96}
_QWENS_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
_QWEN3S_TOWER = _QWENS_TOWER | {"patch_size": 4, "num_position_embeddings": 16}
_SIGLIP = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_QWEN3_VL = {"num_hidden_layers": 4} | _rope("default", mrope_section=[6, 5, 5], mrope_interleaved=True)
_DEEP_TOWER = _QWEN3S_TOWER | {"deepstack_visual_indexes": [0, 1]}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_SHARED_EXPERT = {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 32}
SEEING = {  # the model type, the text model's settings, and the tower's
    "smolvlm": ("idefics3", {"model_type": "llama", "tie_word_embeddings": False}, _SIGLIP | {"image_size": 16}),
    "qwen3.5": ("qwen3_5", _QWEN35, _QWEN3S_TOWER),
    "qwen3.5-moe": ("qwen3_5_moe", _QWEN35 | _EXPERTS | _SHARED_EXPERT, _QWEN3S_TOWER),
    "qwen3-vl": ("qwen3_vl", _QWEN3_VL, _DEEP_TOWER),
    "qwen3-vl-moe": ("qwen3_vl_moe", _QWEN3_VL | _EXPERTS | {"tie_word_embeddings": False}, _DEEP_TOWER),
    "qwen2.5-vl": (
        "qwen2_5_vl",
        {"head_dim": 16} | _rope("default", mrope_section=[2, 3, 3]),
        _QWENS_TOWER | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]},
    ),
    "gemma3": ("gemma3", _GEMMA3, _SIGLIP | {"image_size": 32, "vision_use_head": False}),
    "gemma4": ("gemma4", _GEMMA4 | {"sliding_window": 40}, _GEMMA4S_TOWER),
    "gemma4-small": ("gemma4", tiny.MODELS["gemma4-small"], _GEMMA4S_TOWER | {"use_clipped_linears": True}),
    "gemma4-moe": ("gemma4", _GEMMA4 | _GEMMA4S_EXPERTS | {"sliding_window": 40}, _GEMMA4S_TOWER),
}
_QWENS_MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_GEMMAS_MARKS = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
_GEMMA4S_MARKS = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
_GEMMA4S_MARKS |= {"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"}
_SMOLVLMS_MARKS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
_SMOLVLMS_MARKS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]


def _template(mark):
    parts = (
        "{% for p in m.content %}{% if p.type == 'image' %}" + mark + "{% else %}{{ p.text }}{% endif %}{% endfor %}"
    )
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    return tiny.CHATML.replace("{{ m.content }}", content)


def _smolvlms_processor(folder, _):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(_SMOLVLMS_MARKS, special_tokens=True)
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=_template("<image>"))
    return processor, {"image_token_id": processor.image_token_id, "scale_factor": 2, "pad_token_id": None}


def _qwens_processor(folder, model_type):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(_QWENS_MARKS, special_tokens=True)
    images = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 16 * 16, "longest_edge": 48 * 48})
    kind, videos = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor
    if model_type == "qwen2_5_vl":
        kind, videos = transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor
    processor = kind(images, tokenizer, videos(), chat_template=_template("".join(_QWENS_MARKS[:3])))
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    return processor, dict(zip(names, tokenizer.convert_tokens_to_ids(_QWENS_MARKS), strict=True))


def _gemmas_processor(folder, _):
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=_GEMMAS_MARKS)
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, tokenizer, _template("<start_of_image>"), image_seq_length=16)
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(mark) for name, mark in _GEMMAS_MARKS.items()}
    return processor, ids | {"mm_tokens_per_image": 16}


def _gemma4s_processor(folder, _):
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=_GEMMA4S_MARKS)
    images = transformers.Gemma4ImageProcessor(patch_size=2, max_soft_tokens=70)
    sound, videos = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
    processor = transformers.Gemma4Processor(sound, images, tokenizer, videos, _template("<|image|>"))
    return processor, {"image_token_id": processor.image_token_id}


def write_seeing_model(name, folder, **changes):
    """`changes` are to the text model's settings. A Qwen makes 4 to 36 tokens of a picture, one for 8 x 8 pixels.

    Gemma 3 makes 16, Gemma 4 up to 70, and SmolVLM 4 for each of 3 or 5 tiles.
    """
    model_type, text, tower = SEEING[name]
    tiny.write_tokenizer(folder)
    processors = {"idefics3": _smolvlms_processor, "gemma3": _gemmas_processor, "gemma4": _gemma4s_processor}
    make_processor = processors.get(model_type, _qwens_processor)
    processor, settings = make_processor(folder, model_type)
    processor.tokenizer.chat_template = processor.chat_template
    processor.save_pretrained(folder)

    text = _TEXT | text | {"vocab_size": len(processor.tokenizer)} | changes
    if "vocab_size_per_layer_input" in text:
        text["vocab_size_per_layer_input"] = text["vocab_size"]
    settings |= {"tie_word_embeddings": text["tie_word_embeddings"], "dtype": text["dtype"]}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=dict(tower), **settings)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            is_norm = "norm" in key or ".ln_q." in key
            if is_norm and key.endswith("weight"):
                parameter.normal_(parameter.mean().item(), 0.2)
            elif key.endswith((".A_log", ".dt_bias", "conv1d.weight")):  # a state that lasts, and counts
                parameter.normal_({"A_log": -2.0, "dt_bias": -0.5}.get(key.rpartition(".")[2], 0.0), 0.7)
            else:
                parameter.normal_(0.0, 0.1)
        if model_type == "gemma4":
            tiny.vary_gemma4(model)
    model.save_pretrained(folder)
    return folder


def noise(seed, width=32, height=32):
    """A picture of random pixels."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


class Pixels:
    """transformers' complete model and its processor, which go from a chat's text and pixels to logits."""

    def __init__(self, folder, **processing):
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, **plain)
        self.processor = transformers.AutoProcessor.from_pretrained(folder, **processing)

    def logits(self, chat, tokens):
        """[tokens, vocabulary] for a sequence that begins with the chat's prompt."""
        inputs = dict(
            self.processor(text=chat.text, images=chat.images or None, return_tensors="pt", add_special_tokens=False)
        )
        assert inputs["input_ids"].shape[1] == len(chat.prompt)
        rest = torch.from_numpy(tokens[len(chat.prompt) :])[None]
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.zeros_like(rest)], 1)
        del inputs["attention_mask"]
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], torch.zeros_like(rest)], 1)
        self.model.base_model.rope_deltas = None  # or Qwen would give a text the positions of the picture before it
        with self._as_text(len(chat.prompt), rest):
            return self.model(**inputs, use_cache=False).logits[0]

    def _as_text(self, start, rest):
        """A random model also samples the picture's mark, which transformers would take for a place to fill."""

        def put_back(_, arguments):
            return torch.cat([arguments[0][:, :start], rest], 1) if arguments[0].ndim == 2 else None

        hooks = contextlib.ExitStack()
        for name, module in self.model.named_modules():
            if module is self.model.get_input_embeddings() or name.endswith("embed_tokens_per_layer"):
                hooks.enter_context(module.register_forward_pre_hook(put_back))
        return hooks

    def logprobs(self, chats, batch):
        """The flat logprobs of the batch's trained tokens. Each sequence has a chat."""
        logprobs = []
        for chat, sequence in zip(chats, batch.sequences, strict=True):
            trained = torch.from_numpy(sequence.trained)
            distributions = self.logits(chat, sequence.tokens)[:-1][trained[1:]].log_softmax(1)
            logprobs.append(distributions.gather(1, torch.from_numpy(sequence.tokens)[trained, None])[:, 0])
        return torch.cat(logprobs)


@dataclass
class Chat:
    text: str
    images: list
    prompt: np.ndarray  # with our ids for the pictures
    pictures: tuple


def chats_of(folder, contents, max_pixels=None):
    """A chat for each list of texts and pictures."""
    ours = PictureProcessor(find_model(ModelConfig(str(folder))))
    processor = transformers.AutoProcessor.from_pretrained(folder)
    chats = []
    for content in contents:
        parts = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image"} for x in content]
        text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        images = [x for x in content if not isinstance(x, str)]
        pictures = tuple(ours.prepare(image, max_pixels) for image in images)
        encoded = processor(text=text, images=images or None, add_special_tokens=False, **ours.keywords(max_pixels))
        ids = np.array(encoded["input_ids"][0], np.int64)
        if pictures:
            is_filled = ids == processor.tokenizer.convert_tokens_to_ids(ours.filled_token)
            ids[is_filled] = np.concatenate([picture.ids for picture in pictures])
        chats.append(Chat(text, images, ids, pictures))
    return chats


def mixed_chats(folder):
    """Equal text with different pictures, several pictures in different shapes, one of them twice, and none."""
    wide = noise(1, 48, 24)
    return chats_of(
        folder,
        [
            ["look: ", wide, "what is it?"],
            ["look: ", noise(2, 48, 24), "what is it?"],
            [noise(3, 16, 40), "and", wide, noise(4), "or", wide, "?"],
            ["no picture at all"],
        ],
    )


def room_for(chats):
    """The length of an engine's sequences that leaves each of these 40 new tokens."""
    return 256 if max(len(chat.prompt) for chat in chats) <= 216 else 384


def new_tower(model, mesh, kept_tokens=10_000):
    return Tower(model, mesh.device, PictureProcessor(model).pixels, kept_tokens)


def seeing_trainer(
    folder, mesh, optim=None, dtype="auto", train_vision=False, lora=None, kept_tokens=10_000, train=(), **options
):
    """The trainer, and its tower."""
    from spmd_rl.trainer.megatron import Trainer

    model = find_model(ModelConfig(str(folder), dtype=dtype, train_vision=train_vision), lora=lora)
    tower = new_tower(model, mesh, kept_tokens)
    config = TrainConfig(**{"micro_batch_tokens": 256} | dict(train))
    return Trainer(model, config, optim or OptimConfig(lr=0.0), mesh, tower=tower, **options), tower


def sample_chats(generator, chats, new_tokens=12):
    """The sampled batch, and the generator's flat logprobs."""
    requests = [Request(chat.prompt, new_tokens, seed, pictures=chat.pictures) for seed, chat in enumerate(chats)]
    done = dict(generator.generate(requests, Sampling()))
    sequences = [Sequence.of(chat.prompt, done[at].tokens, chat.pictures) for at, chat in enumerate(chats)]
    return Batch(tuple(sequences)), np.concatenate([done[at].logprobs for at in range(len(chats))])
