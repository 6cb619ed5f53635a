"""What becomes of a few rows: each is kept, dropped and counted, or refused with its place."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jinja2
import pyarrow

from spmd_rl.data import row_layouts
from spmd_rl.data.chat import Chat, Malformed, Tools, Unusable
from spmd_rl.data.encoding import BREAK
from spmd_rl.data.omissions import left_out
from spmd_rl.data.readers import Row
from spmd_rl.data.row_layouts import Content
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.errors import UsageError

CODEC = pyarrow.Codec("snappy")  # zlib takes ten times as long
_BLOCK_TOKENS, _BLOCK_ROWS = 1024, 16  # short rows are far quicker to pickle together


class Portion:
    """One process fills it, and a `Dataset` takes it up."""

    def __init__(self, system_prompt: str | None, source: str = "") -> None:
        self._system_prompt, self.source = system_prompt, source
        self.lengths: list[int] = []  # in tokens
        self.blocks: list[tuple[bytes, int, int]] = []  # a compressed pickle of rows, its size before, and how many
        self._waiting: list[object] = []
        self._waiting_tokens = 0
        self.dropped: Counter[str] = Counter()  # by the reason
        self.altered: Counter[str] = Counter()  # the rows that are kept but not seen whole, by what befell them
        self.layouts: Counter[str] = Counter()  # by the fields that were read
        self.columns: dict[str, str] = {}  # the fields of any row, by our name and by the file's

    def content(self, row: Row, layout: Callable[[row_layouts.Fields], Content], tokenizer: Tokenizer) -> Content:
        """What `layout` finds in the row, as a chat wherever it should be one, and with its system message."""
        content, system = layout(row.fields), row_layouts.system_of(row.fields) or self._system_prompt
        row_layouts.check_obeyed(row.fields, is_trained=bool(content.replies))
        self.layouts[content.source] += 1
        prompt, replies = content.prompt, content.replies
        if isinstance(prompt, str):
            if not prompt or (system is None and not (content.is_question and tokenizer.has_chat_template)):
                return replace(content, replies=tuple("\n" + x for x in replies)) if content.is_question else content
            prompt = [{"role": "user", "content": prompt}]
            replies = tuple([{"role": "assistant", "content": reply}] for reply in replies)
        if not tokenizer.has_chat_template:
            raise Malformed(
                "a chat or a system prompt needs a chat template, which the tokenizer lacks; "
                "use plain text, or another --model.tokenizer"
            )
        if system is not None and (prompt or replies[0])[0]["role"] != "system":
            prompt = [{"role": "system", "content": system}, *prompt]
        return content if prompt is content.prompt else replace(content, prompt=prompt, replies=replies)

    @contextmanager
    def blaming(self, row: Row) -> Iterator[None]:
        """Turns what is wrong with a row into an error that says where it is, or counts the row as dropped."""
        try:
            yield
        except Unusable as reason:
            self.dropped[str(reason)] += 1
        except Malformed as error:
            raise UsageError(f"{row.place}: {error}") from None
        except UnicodeEncodeError:
            raise UsageError(f"{row.place}: it holds half of a surrogate pair, which is not text") from None
        except (jinja2.TemplateError, TypeError) as error:
            raise UsageError(f"{row.place}: the chat template refuses it: {error}") from None

    def audit(self, row: Row, sides: Iterable[tuple[Chat | None, str, list[int]]], tokenizer: Tokenizer) -> None:
        """Count what the model will not see of a row, from each of its chats with its text and its ids."""
        found, system = set(), row_layouts.system_of(row.fields)
        for chat, text, ids in sides:
            if system is not None and (chat is None or chat.messages[0]["content"] != system):
                found.add("the row's `system` is not shown, since it has no chat or that has its own")
            if chat is None and row.fields.get("tools"):
                found.add("the row's `tools` are not shown, since it is raw text")
            missing = left_out(chat, text.replace(BREAK, "")) if chat else ()
            found |= {f"the chat template leaves out {kind}" for kind in missing}
            found |= {"the tokenizer cannot write some characters"} if tokenizer.loses(text, ids) else set()
        if found:
            self.altered.update(sorted(found))

    def keep(self, item: object, length: int) -> None:
        self.lengths.append(length)
        self._waiting.append(item)
        self._waiting_tokens += length
        if self._waiting_tokens >= _BLOCK_TOKENS or len(self._waiting) == _BLOCK_ROWS:
            self.end_block()

    def end_block(self) -> None:
        if self._waiting:
            stored = pickle.dumps(self._waiting, pickle.HIGHEST_PROTOCOL)
            self.blocks.append((CODEC.compress(stored, asbytes=True), len(stored), len(self._waiting)))
            self._waiting, self._waiting_tokens = [], 0


def chat_of(row: Row, messages: list[Any], tools: Tools | None = None) -> Chat:
    """These messages, with the row's own switches. An environment's `tools` take the place of the row's."""
    return Chat(messages, tools or row_layouts.tools_of(row.fields), row_layouts.switches_of(row.fields))


def check_ids(row: Row, ids: Sequence[int], vocab_size: int) -> None:
    if max(ids, default=0) >= vocab_size:
        raise UsageError(
            f"{row.place}: token {max(ids)} is outside the model's vocabulary of {vocab_size}; "
            "is --model.tokenizer the right one?"
        )
