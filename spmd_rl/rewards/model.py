"""What a reward model reads: a sample as text, in its own template and tokens."""

import jinja2
import numpy as np

from spmd_rl.batch import Sequence
from spmd_rl.data.chat import Chat, Malformed, Messages
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import Pretrained


class RewardReader:
    def __init__(self, model: Pretrained) -> None:
        self._model, self._tokenizer = model, Tokenizer(model)

    def sequence(self, prompt: str | Messages, reply: str | Messages, place: str) -> Sequence | None:
        """Its one score is that of the last token which is no padding, as in transformers. None if it is too long."""
        tokenizer = self._tokenizer
        try:
            text = self._text(prompt, reply)
        except (Malformed, jinja2.TemplateError, TypeError) as error:
            raise UsageError(f"--reward.model: its chat template refuses {place}: {error}") from None
        ids = np.array(tokenizer.encode([text], [not isinstance(prompt, str)])[0], np.int64)
        if len(ids) > self._model.context_length:
            return None
        return Sequence.of(ids[: np.flatnonzero(ids != self._model.config.pad_token_id).max(initial=0) + 1], [0])

    def _text(self, prompt: str | Messages, reply: str | Messages) -> str:
        tokenizer = self._tokenizer
        messages = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
        first, *rest = tokenizer.as_text(messages, keeps_markup=True)
        if isinstance(prompt, str):
            return prompt + first["content"]
        if not tokenizer.has_chat_template:
            raise Malformed("it has none; see --reward.tokenizer")
        if prompt[-1]["role"] == "assistant":  # which the model has gone on with
            prompt, first = prompt[:-1], first | {"content": prompt[-1]["content"] + first["content"]}
        return tokenizer.render(Chat([*prompt, first, *rest]), open_turn=False)
