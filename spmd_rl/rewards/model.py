"""What a reward model reads: a sample as text, in its own template and tokens."""

from dataclasses import replace

import jinja2
import numpy as np

from spmd_rl.batch import Sequence, concatenate_ids
from spmd_rl.data.chat import Chat, Malformed, Messages
from spmd_rl.data.dataset import Dataset
from spmd_rl.data.picture_files import PictureFile
from spmd_rl.data.picture_marks import files_in, files_marked_in
from spmd_rl.data.portion import chat_of
from spmd_rl.data.prompts import Prompt
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import Pretrained


def for_scoring(text: Sequence, model: Pretrained) -> Sequence:
    """Return a sequence whose last value is the score: as in transformers, that of the last token that is no padding.

    A model gives a value for each token that precedes a trained one, so one arbitrary trained token follows.
    """
    end = np.flatnonzero(text.tokens != model.classifier_pad_id).max(initial=0) + 1
    return Sequence(np.append(text.tokens[:end], 0), np.append(text.trained[:end], True), pictures=text.pictures)


def question_of(prompt: Prompt) -> str | Chat:
    """Return a prompt as raw text, or as a chat with its row's tools and switches, as a reward model is trained."""
    if isinstance(prompt.content, str):
        return prompt.content
    return chat_of(prompt.row, prompt.content)


class RewardReader:
    """Renders and tokenizes samples for one reward model."""

    def __init__(self, model: Pretrained, max_pixels: int | None = None) -> None:
        self._model = model
        self._tokenizer = Tokenizer(model, max_pixels=max_pixels if model.sees_pictures else None)
        # Text that stands alone may get a space before it, so only its last id is the token.
        (ids,) = self._tokenizer.encode([self._tokenizer.end_of_text], [True])
        self._end_of_text = np.array(ids[-1:], np.int64)

    def check_prompts(self, prompts: Dataset[Prompt]) -> None:
        """Raise `UsageError` for a source of which this model could score no sample, or whose form it refuses."""
        if prompts.picture_count and not self._model.sees_pictures:
            raise UsageError(
                f"--reward.model: {self._model.options.name} takes only text, and {prompts.source} has pictures"
            )
        for name, rows in prompts.parts.items():
            if not any(self._leaves_room(prompts[row]) for row in rows):
                raise UsageError(
                    f"--reward.model: every prompt of {name or prompts.source} is beyond the context of "
                    f"{self._model.options.name}, which has {self._model.context_length} tokens, so no sample would "
                    "get a reward. Take a reward model with a longer context, or shorter prompts"
                )

    def sequence(
        self, prompt: str | Chat, reply: str | Messages, place: str, files: tuple[PictureFile, ...] = ()
    ) -> Sequence | None:
        """Tokenize a sample, or return None if it exceeds the model's context.

        `place` is its row's, for errors, and `files` are that row's pictures.
        """
        tokenizer = self._tokenizer
        try:
            text = self._text(prompt, reply)
        except (Malformed, jinja2.TemplateError, TypeError) as error:
            raise UsageError(f"--reward.model: its chat template refuses {place}: {error}") from None
        is_chat = not isinstance(prompt, str)
        ids = np.array(tokenizer.encode([text], [is_chat])[0], np.int64)
        if not is_chat:  # the head was trained at the EOS, as it is at the token with which a template ends a turn
            ids = concatenate_ids([ids, self._end_of_text])
        if len(ids) > self._model.context_length:
            return None
        if not isinstance(prompt, str):
            files += tuple(files_in(prompt.messages))
        if not isinstance(reply, str):
            files += tuple(files_in(reply))
        pictures = tokenizer.prepare_pictures(files_marked_in(text, files))
        return for_scoring(Sequence.of(ids, [], pictures), self._model)

    def _leaves_room(self, prompt: Prompt) -> bool:
        """Tell whether any reply fits after the prompt. One that an environment writes is not known yet, and passes."""
        return not prompt.content or self.sequence(question_of(prompt), "a", prompt.row.place) is not None

    def _text(self, prompt: str | Chat, reply: str | Messages) -> str:
        tokenizer = self._tokenizer
        if isinstance(reply, str):
            reply = [{"role": "assistant", "content": reply}]
        first, *rest = tokenizer.as_text(reply, keeps_markup=True)
        if isinstance(prompt, str):
            return prompt + first["content"]
        if not tokenizer.has_chat_template:
            raise Malformed("it has none; see --reward.tokenizer")
        messages = prompt.messages
        if messages[-1]["role"] == "assistant":  # a prefill, which the reply continues
            first = first | {"content": messages[-1]["content"] + first["content"]}
            messages = messages[:-1]
        return tokenizer.render(replace(prompt, messages=[*messages, first, *rest]), open_turn=False)
