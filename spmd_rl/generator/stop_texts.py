"""Finds where a text ends a completion. The engine itself knows only ids."""

from collections.abc import Collection

from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.envs.thoughts import THOUGHT_ENDS, ends_in_thought, find_stop, names_a_tag, opens_thought


class StopTexts:
    """The run's `texts` end a completion wherever they come. A request's `reply_texts` count only in the reply."""

    def __init__(self, texts: Collection[str], tokenizer: Tokenizer, reply_texts: Collection[str] = ()) -> None:
        self._texts = texts
        self._reply_texts = reply_texts
        self.tokenizer = tokenizer
        sought = list(texts)
        if reply_texts:
            sought += [*reply_texts, *THOUGHT_ENDS]
        self._reach = max((len(text.encode()) for text in sought), default=0) + 1  # a token has at least one byte
        self._is_thinking = False  # known of the one completion that `for_request` has made this for

    def for_request(self, reply_texts: Collection[str]) -> "StopTexts | None":
        """The stop texts of one completion, or None if there are none to look for."""
        if not (self._texts or reply_texts):
            return None
        return StopTexts(self._texts, self.tokenizer, reply_texts)

    def end(self, ids: list[int], start: int, checked: int) -> int | None:
        """The least `end` for which `ids[start:end]` holds a stop text, or None. `ids[start:checked]` holds none."""
        first = max(checked - self._reach, start)
        if len(ids) <= checked or not self._has_stopped(ids, start, first, len(ids)):
            return None
        for end in range(checked + 1, len(ids)):
            if self._has_stopped(ids, start, first, end):
                return end
        return len(ids)

    def _has_stopped(self, ids: list[int], start: int, first: int, end: int) -> bool:
        """The whole completion is decoded only if its latest ids, from `first` on, hold a text that may count."""
        latest = self.tokenizer.decode(ids[first:end], special=True)
        if any(text in latest for text in self._texts):
            return True
        if any(closer in latest for closer in THOUGHT_ENDS):
            self._is_thinking = False
        candidates = [text for text in self._reply_texts if text in latest]
        if not candidates or (self._is_thinking and not any(names_a_tag(text) for text in candidates)):
            return False

        completion = self.tokenizer.decode_with_tags(ids[start:end])
        starts_in_thought = opens_thought(ids[:start], self.tokenizer)
        if find_stop(completion, self._reply_texts, starts_in_thought) is not None:
            return True
        self._is_thinking = ends_in_thought(completion, starts_in_thought)
        return False
