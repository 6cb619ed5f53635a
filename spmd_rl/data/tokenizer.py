"""Text to token ids and back, the way the model was taught to see them."""

import contextlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import transformers
from transformers import AutoTokenizer

from spmd_rl.data.chat import Chat, Malformed, Messages, Tools, as_tools, tool_call
from spmd_rl.data.toolcalls import with_calls_spelled_out, with_tools_spelled_out
from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import Pretrained, local_folder

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_MARK = "the_reply_ends_here"
_EXCHANGE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]


class Tokenizer:
    """The model's tokenizer and chat template."""

    def __init__(self, model: Pretrained, thinking: bool | None = None) -> None:
        name, flag = model.options.tokenizer, f"--{model.role}.tokenizer"
        folder, is_trusted = model.folder if name is None else local_folder(name, flag), model.options.trust_remote_code
        if is_trusted and not Path(name or model.options.name).expanduser().is_dir():
            local_folder(name or model.options.name, flag, "*.py")
        # Given only a config.json, transformers would hand out a tokenizer with an empty vocabulary.
        if not any((folder / file).exists() for file in _VOCABULARY_FILES):
            raise UsageError(f"{name or model.options.name} has no tokenizer; name one with {flag}")
        known = {"config": model.config} if name is None else {}  # so that no code is run to read it again
        try:
            if not is_trusted and _needs_own_code(folder):  # or transformers would quietly take another class
                raise ValueError("it has code of its own, which runs only with --model.trust-remote-code")
            self._hf: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=is_trusted, **known)
        except Exception as error:
            raise UsageError(f"cannot load the tokenizer of {name or model.options.name}: {error}") from None
        self._model, self._thinking, self.vocab_size = model, thinking, model.config.vocab_size
        bos = self._hf.bos_token_id
        self._opening = [bos] if bos is not None and self._hf.encode("a")[:1] == [bos] else []

    @property
    def has_chat_template(self) -> bool:
        return self._hf.chat_template is not None

    @property
    def end_of_text(self) -> str:
        return self._hf.eos_token or ""

    def render(self, chat: Chat, open_turn: bool = True) -> str:
        """A chat as text, by default up to where the assistant's next turn begins."""
        messages, tools = chat.messages, chat.tools
        if tools and not self._knows_tools:
            messages, tools = with_tools_spelled_out(messages, tools), None
        if any(each["role"] == "tool" or "tool_calls" in each for each in messages) and not self._knows_calls:
            messages = with_calls_spelled_out(messages)
        return self._template(messages, tools, open_turn, self._thinking if chat.thinking is None else chat.thinking)

    def encode(self, texts: list[str], rendered: list[bool]) -> list[list[int]]:
        """Ids of prompts. A rendered chat has its special tokens; plain text gets a BOS if it needs and lacks one."""
        encoded = self._encoded(texts)["input_ids"]
        return [self._bos(ids, is_chat) + ids for ids, is_chat in zip(encoded, rendered, strict=True)]

    def encode_with_ends(self, texts: list[str], rendered: list[bool]) -> list[tuple[list[int], list[int]]]:
        """The same ids, and the character at which each one ends."""
        if not self._hf.is_fast:
            raise UsageError("finding the replies needs a tokenizer.json; name one with --model.tokenizer")
        encoded = (
            self._encoded(texts, return_offsets_mapping=True) if texts else {"input_ids": [], "offset_mapping": []}
        )
        return [
            ((bos := self._bos(ids, is_chat)) + ids, [0] * len(bos) + [end for _, end in spans])
            for ids, spans, is_chat in zip(encoded["input_ids"], encoded["offset_mapping"], rendered, strict=True)
        ]

    def between_turns(self, observations: Chat) -> list[int]:
        """What follows the token that ended a turn: the template's own spacing, these messages, and the next header."""
        text = self.render(Chat([*_EXCHANGE, *observations.messages], None, observations.thinking))
        if _MARK not in text:
            raise Malformed("the chat template leaves out the assistant's earlier turns")
        (ids,) = self.encode([text.partition(_MARK)[2]], [True])
        return ids if self.end_of_turn is None else ids[ids.index(self.end_of_turn) + 1 :]

    def decode(self, ids: list[int], special: bool = False) -> str:
        return self._hf.decode(ids, skip_special_tokens=not special)

    def decode_turn(self, ids: list[int]) -> str:
        """Without the token that ended it, but with other special ones, which may mark a tool call."""
        return self.decode(ids[:-1] if ids[-1] in self.stop_ids else ids, special=True)

    def vocabulary(self) -> dict[int, str]:
        return {index: token for token, index in self._hf.get_vocab().items()}

    @cached_property
    def stop_ids(self) -> list[int]:
        """Every token that ends a turn: those that any of the model's files names, and the chat template's."""
        declared = [self._hf.eos_token_id, getattr(self._model.config, "eos_token_id", None), self.end_of_turn]
        if (generation := self._model.folder / "generation_config.json").exists():
            declared.append(json.loads(generation.read_bytes()).get("eos_token_id"))
        ids = {i for entry in declared for i in (entry if isinstance(entry, list) else [entry])}
        return sorted(i for i in ids if i is not None and i < self.vocab_size)

    @cached_property
    def stop_texts(self) -> list[str]:
        return [text for i in self.stop_ids if (text := self.decode([i], special=True))]

    @cached_property
    def end_of_turn(self) -> int | None:
        """The special token that the template puts after a reply. Base models' files often do not name it."""
        _, found, after = self._tried(_EXCHANGE).rpartition(_MARK)
        following = self._hf.encode(after.lstrip(), add_special_tokens=False) if found else []
        return following[0] if following and following[0] in self._hf.added_tokens_decoder else None

    def save(self, folder: Path) -> None:
        self._hf.save_pretrained(folder)

    @cached_property
    def _knows_tools(self) -> bool:
        schema = {"name": _MARK, "description": "", "parameters": {"type": "object", "properties": {}}}
        return _MARK in self._tried(_EXCHANGE[:1], as_tools([schema]))

    @cached_property
    def _knows_calls(self) -> bool:
        call = {"role": "assistant", "content": "", "tool_calls": [tool_call(_MARK, {})]}
        return _MARK in self._tried([_EXCHANGE[0], call])

    def _tried(self, messages: Messages, tools: Tools | None = None) -> str:
        """The template's text, or none if it refuses."""
        with contextlib.suppress(jinja2.TemplateError, TypeError):
            return self._template(messages, tools, False, self._thinking) if self.has_chat_template else ""
        return ""

    def _template(self, messages: Messages, tools: Tools | None, open_turn: bool, thinking: bool | None) -> str:
        switches = {} if thinking is None else {"enable_thinking": thinking}
        return self._hf.apply_chat_template(
            messages, tools, tokenize=False, add_generation_prompt=open_turn, **switches
        )

    def _encoded(self, texts: list[str], **more: bool) -> Any:
        return self._hf(texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **more)

    def _bos(self, ids: list[int], is_chat: bool) -> list[int]:
        return [] if is_chat or ids[:1] == self._opening else self._opening


def _needs_own_code(folder: Path) -> bool:
    settings = json.loads(file.read_bytes()) if (file := folder / "tokenizer_config.json").exists() else {}
    return bool(settings.get("auto_map")) and not hasattr(transformers, settings.get("tokenizer_class") or "")
