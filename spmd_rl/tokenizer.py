"""Text to token ids and back, the way the model was taught to see them."""

import contextlib
import json
from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoTokenizer

from spmd_rl.errors import UsageError
from spmd_rl.pretrained import Pretrained, local_folder

type Messages = list[dict[str, Any]]

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_MARK = "The reply ends here"


class Tokenizer:
    """The model's tokenizer and chat template."""

    def __init__(self, model: Pretrained, thinking: bool | None = None) -> None:
        name = model.options.tokenizer
        folder = model.folder if name is None else local_folder(name, "--model.tokenizer")
        # Given only a config.json, transformers would hand out a tokenizer with an empty vocabulary.
        if not any((folder / file).exists() for file in _VOCABULARY_FILES):
            raise UsageError(f"{name or model.options.name} has no tokenizer; name one with --model.tokenizer")
        try:
            self._hf: Any = AutoTokenizer.from_pretrained(folder)
        except Exception as error:
            raise UsageError(f"cannot load the tokenizer of {name or model.options.name}: {error}") from None
        self._model = model
        self._switches = {} if thinking is None else {"enable_thinking": thinking}
        bos = self._hf.bos_token_id
        self._opening = [bos] if bos is not None and self._hf.encode("a")[:1] == [bos] else []

    @property
    def has_chat_template(self) -> bool:
        return self._hf.chat_template is not None

    def render(self, messages: Messages, open_turn: bool = True) -> str:
        """A chat as text, by default up to where the assistant's next turn begins."""
        return self._hf.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_turn, **self._switches)

    def encode(self, texts: list[str], rendered: list[bool]) -> list[list[int]]:
        """Ids of prompts. A rendered chat has its special tokens; plain text gets a BOS if it needs and lacks one."""
        encoded = self._hf(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
        return [
            ids if is_chat or ids[:1] == self._opening else self._opening + ids
            for ids, is_chat in zip(encoded, rendered, strict=True)
        ]

    def decode(self, ids: list[int]) -> str:
        return self._hf.decode(ids, skip_special_tokens=True)

    def stop_ids(self) -> list[int]:
        """Every token that ends a turn: those that any of the model's files names, and the chat template's."""
        declared = [self._hf.eos_token_id, getattr(self._model.config, "eos_token_id", None), self._end_of_turn()]
        if (generation := self._model.folder / "generation_config.json").exists():
            declared.append(json.loads(generation.read_bytes()).get("eos_token_id"))
        ids = {i for entry in declared for i in (entry if isinstance(entry, list) else [entry])}
        return sorted(i for i in ids if i is not None and i < self._model.config.vocab_size)

    def save(self, folder: Path) -> None:
        self._hf.save_pretrained(folder)

    def _end_of_turn(self) -> int | None:
        """The special token that the template puts after a reply. Base models' files often do not name it."""
        if not self.has_chat_template:
            return None
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
        with contextlib.suppress(jinja2.TemplateError):
            _, found, after = self.render(chat, open_turn=False).rpartition(_MARK)
            following = self._hf.encode(after.lstrip(), add_special_tokens=False) if found else []
            if following and following[0] in self._hf.added_tokens_decoder:
                return following[0]
        return None
