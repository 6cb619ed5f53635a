"""Text to token ids and back, the way the model was taught to see them."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import jinja2
import numpy as np
from transformers import PreTrainedTokenizerBase

from spmd_rl.batch import FIRST_PICTURE_ID, Ints, Picture
from spmd_rl.data import channel_format, reasoning
from spmd_rl.data.chat import Chat, Malformed, Message, Messages, Unusable, as_list, thought_and_reply
from spmd_rl.data.encoding import BREAK, Encoded, encode_texts, encode_with_own_code
from spmd_rl.data.harmony import read_turn
from spmd_rl.data.picture_encoding import PictureEncoder, decode_with_pictures
from spmd_rl.data.picture_files import PictureFile
from spmd_rl.data.picture_marks import FILES, OPENER, PICTURE_MARK, escape_other_marks, files_in
from spmd_rl.data.template import KEPT_CLOSER, Template
from spmd_rl.data.tokenizer_files import PROBE_TEXT, load_tokenizer
from spmd_rl.model.pretrained import Pretrained

_MARKUP = re.compile(r"<[^{}]+>|\[\D.*\]")  # such as <think> and [INST]
_THOUGHT_TAGS = {"[THINK]": "<think>", "[/THINK]": "</think>", "<think>": "<think>", "</think>": "</think>"}
_THOUGHT_TAGS |= {token: token for token in (channel_format.CHANNEL, channel_format.THOUGHT_CLOSER)}  # renamed later
_END_OF_PREFILL = "zq0END0qz"
_CHARACTERS_PER_TOKEN = 8  # more than usual text has
_TOKENS_AT_A_CUT = 64  # cutting a text may change this many of its last tokens


class Tokenizer:
    """The model's tokenizer and chat template."""

    def __init__(
        self,
        model: Pretrained,
        thinking: bool | None = None,
        max_pixels: int | None = None,
        readers: tuple[Pretrained, ...] = (),
    ) -> None:
        """`readers` are the other models that read its ids, and so must see pictures as this one does."""
        self._model = model
        self._arguments = (model, thinking, max_pixels, readers)
        self._hf = load_tokenizer(model)
        self._template = Template(self._hf, thinking, model.sees_pictures)
        self._pictures = PictureEncoder(model, self._template, max_pixels, readers)
        self.sees_pictures = model.sees_pictures
        self.vocab_size = model.config.vocab_size
        self._bos_id = None  # set only if the tokenizer begins plain text with it
        if self._hf.encode("a")[:1] == [self._hf.bos_token_id]:
            self._bos_id = self._hf.bos_token_id

    def copy(self) -> "Tokenizer":
        """Load it again, for another thread: encoding changes a tokenizer."""
        return Tokenizer(*self._arguments)

    def check_pictures(self, files: Iterable[PictureFile]) -> None:
        """Raise `Malformed` unless the run's models take each of these."""
        for file in files:
            self._pictures.check(file)

    def prepare_pictures(self, files: Iterable[PictureFile]) -> tuple[Picture, ...]:
        """Return the pictures whose ids `encode` gives for these files' marks."""
        return self._pictures.prepare(files)

    @property
    def picture_placeholder(self) -> str:
        """What the chat template writes for a picture, or "" if it shows none."""
        return self._template.picture_placeholder

    @property
    def has_chat_template(self) -> bool:
        return self._hf.chat_template is not None

    @property
    def pretrained(self) -> PreTrainedTokenizerBase:
        """transformers' tokenizer, for a library that reads the vocabulary from it."""
        return self._hf

    def has_token(self, text: str) -> bool:
        """Tell whether this text is one of the tokens that were added to the vocabulary, as `<think>` may be."""
        return text in self._hf.get_added_vocab()

    @property
    def end_of_text(self) -> str:
        return self._hf.eos_token or ""

    def render(self, chat: Chat, open_turn: bool = True) -> str:
        """Return a chat as text. With `open_turn` it ends with the generation prompt. Tools' results stay text."""
        self.check_pictures(files_in(chat.messages))
        if any(message["role"] == "tool" for message in chat.messages):
            messages = list(chat.messages)
            for index, message in enumerate(messages):
                if message["role"] == "tool":
                    messages[index] = _escape_message(message, self._markup_tokens)
            chat = replace(chat, messages=messages)
        return self._template.render(chat, open_turn)

    def arrange(self, chat: Chat) -> Chat:
        """Return the chat with the assistant's turns as they will be rendered, or `chat` itself if none changes."""
        return self._template.arrange(chat)

    def check_complete(self, chat: Chat, text: str) -> None:
        """Raise `Unusable` unless `text` shows all of a finished chat. Earlier turns' reasoning may be missing."""
        self._template.check_complete(chat, text, open_turn=False)

    def find_needed_thinking(self, chat: Chat, text: str) -> bool | None:
        """Return the `enable_thinking` that a finished chat's replies need, if its own switch contradicts them."""
        return self._template.find_needed_thinking(chat, text)

    def render_prompt(self, chat: Chat) -> str:
        """Render all of a chat, or raise `Unusable`. A last turn of the assistant is left open, to be continued."""
        *earlier, last = chat.messages
        if last["role"] == "assistant":
            if "tool_calls" in last or not earlier:
                raise Malformed("the prompt ends with the assistant's turn, which cannot be continued")
            if last["content"]:
                return self._render_prefilled(chat)
            chat = replace(chat, messages=earlier)
        text = self.render(chat)
        self._template.check_complete(chat, text, open_turn=True)
        return text

    def _render_prefilled(self, chat: Chat) -> str:
        """Render the last turn as a finished reply is rendered for training, and cut the text where that turn ends."""
        *earlier, last = chat.messages

        def ending_in(content: str) -> Chat:
            return replace(chat, messages=[*earlier, last | {"content": content}])

        content = last["content"]
        is_within_thought = content.lstrip().startswith("<think>") and "</think>" not in content
        closer = "</think>" if is_within_thought else ""
        if is_within_thought or thought_and_reply(last)[0].strip():
            marked = self.keep_last_reasoning(self.restore_think_openers(ending_in(content + _END_OF_PREFILL + closer)))
        else:  # an empty thought stays as it is, since it tells the model not to think
            marked = ending_in(content.replace("</think>", KEPT_CLOSER) + _END_OF_PREFILL)
        text, mark, _ = self.render(marked, open_turn=False).rpartition(_END_OF_PREFILL)
        if is_within_thought and not mark:
            raise Unusable("from which the chat template cuts the last turn's reasoning")
        if not mark:
            raise Malformed("the chat template leaves out the assistant's last turn, so that cannot be continued")
        self.check_complete(ending_in(content + closer), text)
        return text

    def restore_think_openers(self, chat: Chat) -> Chat:
        """Give a `<think>` to each reply that has only `</think>`, where the template would write none."""
        return reasoning.restore_think_openers(chat, self._template)

    def keep_last_reasoning(self, chat: Chat) -> Chat:
        """Return the chat with its last turn rewritten, if the template would cut that turn's reasoning."""
        return reasoning.keep_last_reasoning(chat, self._template, self.thinks_on_a_channel)

    def as_text(self, messages: Messages, keeps_markup: bool = False) -> Messages:
        """Escape what a tool or an environment wrote, so that none of it becomes one of the template's tokens.

        `keeps_markup` is for a model's own text: only special tokens are escaped, and not markup such as `<think>`.
        """
        tokens = self._special_tokens if keeps_markup else self._markup_tokens
        return [_escape_message(message, tokens) for message in messages]

    def encode(self, texts: list[str], rendered: list[bool]) -> list[list[int]]:
        """Return each text's ids. A `rendered` chat has its special tokens; plain text gets a BOS if it needs one."""
        return [encoded.ids for encoded in self._encode_with_bos(texts, rendered, with_ends=False)]

    def encode_with_ends(self, texts: list[str], rendered: list[bool]) -> list[Encoded]:
        """Return the ids that `encode` gives, with the character at which each token ends."""
        return self._encode_with_bos(texts, rendered, with_ends=True)

    def far_exceeds(self, text: str, limit: int) -> int:
        """Return the length of a prefix that has over `limit` tokens already, or 0 if none is found.

        That spares tokenizing all of a huge text.
        """
        length = _CHARACTERS_PER_TOKEN * (limit + _TOKENS_AT_A_CUT)
        while length < len(text):
            if len(self._encode_one(text[:length])) > limit + _TOKENS_AT_A_CUT:
                return length
            length *= 2
        return 0

    def loses_characters(self, text: str, ids: list[int]) -> bool:
        """Tell whether the text's `ids` lack more of it than white space."""
        if self._is_lossless:
            return self._unknown_id is not None and self._unknown_id in ids and self._hf.unk_token not in text
        if OPENER in text and self.sees_pictures:
            pieces = PICTURE_MARK.sub(" ", text)
            return self.loses_characters(pieces.replace(OPENER, ""), self._encode_one(pieces))
        original = "".join(text.replace(BREAK, "").split())
        decoded = "".join(self.decode(ids, special=True).split())
        return original not in decoded

    def between_turns(self, observations: Chat, limit: int, is_closed: bool = True) -> list[int] | None:
        """Return the ids between two turns of the model: the template's spacing, these messages, and the next header.

        `is_closed` says that the model has sampled the token that ends its turn. Otherwise that token comes first.
        Returns None for more than `limit` tokens. Raises `Unusable` if the template would cut the messages.
        """
        self.check_pictures(files_in(observations.messages))
        text = self._template.render_after_reply(replace(observations, messages=self.as_text(observations.messages)))
        if self.far_exceeds(text, limit):
            return None
        ids = self._encode_one(text)
        if self.ends_turns and is_closed:
            ids = self._skip_end_of_turn(ids)
        return ids if len(ids) <= limit else None

    def _skip_end_of_turn(self, ids: list[int]) -> list[int]:
        for position, token in enumerate(ids):
            if token in self.stop_ids or token == self.end_of_earlier_turn:
                return ids[position + 1 :]
        return ids

    def decode(self, ids: list[int] | Ints, special: bool = False) -> str:
        """Return the text of the ids. An array is faster than a list, whose items transformers checks one by one."""
        if self.sees_pictures and np.max(ids, initial=0) >= FIRST_PICTURE_ID:
            return decode_with_pictures(ids, lambda text_ids: self.decode(text_ids, special), shows_pictures=special)
        return self._hf.decode(ids, skip_special_tokens=not special)

    def decode_reply(self, ids: Ints) -> str:
        """Decode a completion as a reward sees it: without special tokens, and with any reasoning within <think>."""
        if self._has_channels:
            turn = read_turn(self.decode_turn(ids.tolist()))
            if turn is not None:
                return turn.content
        text = ""
        start = 0
        is_tag = (ids[:, None] == list(self._thought_tags)).any(1)
        for position in np.flatnonzero(is_tag):
            text += self.decode(ids[start:position]) + self._thought_tags[ids[position]]
            start = position + 1
        return self._with_usual_tags(text + self.decode(ids[start:]))

    def decode_with_tags(self, ids: list[int]) -> str:
        """Decode with the special tokens, but with `<think>` for a thought that the model writes on a channel."""
        return self._with_usual_tags(self.decode(ids, special=True))

    def _with_usual_tags(self, text: str) -> str:
        if self.thinks_on_a_channel:
            return channel_format.with_usual_tags(text)
        return text

    @cached_property
    def thinks_on_a_channel(self) -> bool:
        return self.has_token(channel_format.CHANNEL)

    @property
    def thought_marks(self) -> tuple[str, str] | None:
        """The texts with which the model opens and closes a thought, if it has tokens for that."""
        if self.thinks_on_a_channel:
            return channel_format.THOUGHT_OPENER, channel_format.THOUGHT_CLOSER
        if self.has_token("<think>"):
            return "<think>", "</think>"
        return None

    @cached_property
    def _thought_tags(self) -> dict[int, str]:
        """The usual tag for each token that opens or closes a thought, and that `decode` would leave out."""
        vocabulary = self._hf.get_vocab()
        tags = {vocabulary[token]: tag for token, tag in _THOUGHT_TAGS.items() if token in vocabulary}
        return {token: tag for token, tag in tags.items() if not self.decode([token])}

    def decode_turn(self, ids: list[int]) -> str:
        """Decode a turn without the token that ended it, but with other special tokens, which may mark a tool call."""
        if ids[-1] in self.stop_ids:
            ids = ids[:-1]
        return self.decode_with_tags(ids)

    def vocabulary(self) -> dict[int, str]:
        return {index: token for token, index in self._hf.get_vocab().items()}

    @cached_property
    def stop_ids(self) -> list[int]:
        """Every token that ends a turn: those that any of the model's files names, and the chat template's."""
        ids = {self._hf.eos_token_id, self.end_of_turn, self._hf.get_added_vocab().get(channel_format.END_OF_CALLS)}
        ids.update(as_list(getattr(self._model.config, "eos_token_id", None)))
        generation_config = self._model.folder / "generation_config.json"
        if generation_config.exists():
            ids.update(as_list(json.loads(generation_config.read_bytes()).get("eos_token_id")))
        return sorted(token for token in ids if token is not None and token < self.vocab_size)

    @cached_property
    def stop_texts(self) -> list[str]:
        texts = [self.decode([token], special=True) for token in self.stop_ids]
        return [text for text in texts if text]

    @cached_property
    def end_of_turn(self) -> int | None:
        """The special token that the template puts after a reply. Base models' files often do not name it."""
        return self._special_at_start(self._template.render_ending())

    @cached_property
    def end_of_earlier_turn(self) -> int | None:
        """The special token after a reply that the user answers. In Harmony it differs, and in GLM it is a header."""
        return self._special_before("user")

    @cached_property
    def ends_turns(self) -> bool:
        """Whether a token marks where the assistant stops."""
        return self.end_of_turn is not None or self.end_of_earlier_turn in self.stop_ids

    def closing(self, has_calls: bool) -> str:
        """Return the header that ends a chat's last turn, if only the next turn's header ends a turn. Else ""."""
        if self.end_of_turn is not None or not self.ends_turns:
            return ""
        candidates = [self.end_of_earlier_turn]
        if has_calls:
            candidates.insert(0, self._special_before("tool"))
        for token in candidates:
            if token is not None and token in self.stop_ids:
                return self.decode([token], special=True)
        return ""

    def fingerprint(self) -> str:
        """Hash the vocabulary and the chat template."""
        described = json.dumps([self._hf.get_vocab(), self._hf.chat_template], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()

    def settings_fingerprint(self) -> str:
        """Hash what else decides a row's ids: the tokens that begin and end a text, and how a text is split."""
        settings = [self._hf.bos_token, self._hf.eos_token, self._bos_id, self._encode_one(PROBE_TEXT)]
        return hashlib.sha256(json.dumps(settings).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        self._hf.save_pretrained(folder)
        file = folder / "tokenizer_config.json"
        settings = json.loads(file.read_bytes())
        if settings.get("tokenizer_class") == "TokenizersBackend":  # transformers 4 knows only its other name
            file.write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}, indent=2) + "\n")

    def _special_before(self, role: str) -> int | None:
        """Return the special token that follows a reply, if a message of this role comes next."""
        with contextlib.suppress(jinja2.TemplateError, TypeError, ValueError):
            return self._special_at_start(self._template.render_after_reply(Chat([{"role": role, "content": "a"}])))
        return None

    def _special_at_start(self, text: str) -> int | None:
        ids = self._hf.encode(text.lstrip(), add_special_tokens=False)
        if ids and ids[0] in self._hf.added_tokens_decoder:
            return ids[0]
        return None

    @cached_property
    def _has_channels(self) -> bool:
        return "<|channel|>" in self._hf.get_added_vocab()

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        added = self._hf.added_tokens_decoder.values()
        return _match_any([token.content for token in added if token.special])

    @cached_property
    def _markup_tokens(self) -> re.Pattern[str]:
        """Matches the special tokens, and the other added ones that look like markup."""
        added = self._hf.added_tokens_decoder.values()
        tokens = [token.content for token in added if token.special or _MARKUP.fullmatch(token.content)]
        if not self._hf.is_fast:  # Kimi's also reads its reserved tokens, which it lists as ordinary ones
            tokens += [token for token in self._hf.get_vocab() if token.startswith("<|reserved_")]
        return _match_any(tokens)

    @cached_property
    def _is_lossless(self) -> bool:
        return self.decode(self._encode_one(PROBE_TEXT)).strip() == PROBE_TEXT

    @cached_property
    def _unknown_id(self) -> int | None:
        """The id of an unknown character. None where the tokenizer names its BOS or EOS as that."""
        if self._hf.unk_token_id in (*self.stop_ids, self._hf.bos_token_id):
            return None
        return self._hf.unk_token_id

    def _encode_with_bos(self, texts: list[str], rendered: list[bool], with_ends: bool) -> list[Encoded]:
        results = self._encode(texts, with_ends)
        for encoded, is_chat in zip(results, rendered, strict=True):
            if self._bos_id is not None and not is_chat and encoded.ids[:1] != [self._bos_id]:
                encoded.ids.insert(0, self._bos_id)
                if with_ends:
                    encoded.ends.insert(0, 0)
        return results

    def _encode_one(self, text: str) -> list[int]:
        (encoded,) = self._encode([text], with_ends=False)
        return encoded.ids

    def _encode(self, texts: list[str], with_ends: bool) -> list[Encoded]:
        """Encode texts without adding any special token."""
        if not (self.sees_pictures and any(OPENER in text for text in texts)):
            return self._encode_plain(texts, with_ends)

        def encode_text(text: str) -> Encoded:
            return self._encode_plain([text], with_ends=True)[0]

        return [self._pictures.encode(text, encode_text, self._hf.convert_tokens_to_ids) for text in texts]

    def _encode_plain(self, texts: list[str], with_ends: bool) -> list[Encoded]:
        if self._hf.is_fast and type(self._hf).__module__.startswith("transformers."):
            return encode_texts(self._hf.backend_tokenizer, texts, with_ends)
        return [encode_with_own_code(self._hf, text, with_ends) for text in texts]


def _match_any(tokens: list[str]) -> re.Pattern[str]:
    """Compile a pattern for any of these tokens that is long enough to hold a `BREAK`."""
    alternatives = [re.escape(token) for token in tokens if len(token) > 1]
    return re.compile("|".join(alternatives) or "(?!)")  # the latter matches nothing


def _escape_message(message: Message, tokens: re.Pattern[str]) -> Message:
    escaped = dict(message)
    for key in ("content", "name"):
        if key in message:
            escaped[key] = escape_other_marks(_escape(message[key], tokens), message.get(FILES, ()))
    return escaped


def _escape(text: str, tokens: re.Pattern[str]) -> str:
    """Put a `BREAK` after the first character of each of these tokens."""

    def insert_break(match: re.Match[str]) -> str:
        token = match.group()
        return token[0] + BREAK + token[1:]

    while True:  # several passes, since one token may overlap another
        escaped = tokens.sub(insert_break, text)
        if escaped == text:
            return text
        text = escaped
