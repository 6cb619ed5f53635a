"""Finds where a text ends a completion. The engine itself knows only ids."""

from collections.abc import Sequence

from spmd_rl.data.tokenizer import Tokenizer


class StopTexts:
    def __init__(self, texts: Sequence[str], tokenizer: Tokenizer) -> None:
        self._texts, self._tokenizer = texts, tokenizer
        self._reach = max((len(text.encode()) for text in texts), default=0) + 1  # a token has at least one byte

    def with_further(self, texts: Sequence[str]) -> "StopTexts | None":
        """None if there are none to look for."""
        return StopTexts([*self._texts, *texts], self._tokenizer) if self._texts or texts else None

    def end(self, ids: Sequence[int], start: int, checked: int) -> int | None:
        """Where the ids from `start` on first hold one of the texts. Up to `checked` they are known to hold none."""
        first = max(checked - self._reach, start)

        def holds_one(end: int) -> bool:
            return any(map(self._tokenizer.decode(list(ids[first:end]), special=True).__contains__, self._texts))

        is_found = len(ids) > checked and holds_one(len(ids))
        return next(filter(holds_one, range(checked + 1, len(ids) + 1))) if is_found else None
