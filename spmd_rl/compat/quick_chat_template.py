"""`apply_chat_template` spends three quarters of its time on copying and cleaning its arguments, anew for each chat.

That is a third of all the time that a large data set takes to read. Plain messages need none of it.
Jinja's sandbox takes half of what is left, to judge `loop.first` anew each time, though only its type matters.
"""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _compile_jinja_template


def renderer(tokenizer: Any, switches: dict[str, Any]) -> Callable[[list[dict[str, Any]], bool], str | None]:
    """From messages, and whether to add the generation prompt, to the text. None for what is not plain."""
    is_usual = type(tokenizer).apply_chat_template is PreTrainedTokenizerBase.apply_chat_template
    if not (is_usual and isinstance(tokenizer.chat_template, str)):
        return lambda *_: None
    template = _compile_jinja_template(tokenizer.chat_template)
    template.environment.is_safe_attribute = _remembering(template.environment)
    known = {**template.globals, **tokenizer.special_tokens_map, "tools": None, "documents": None, **switches}

    def render(messages: list[dict[str, Any]], open_turn: bool) -> str | None:
        if not messages or any(len(message) > 2 for message in messages):  # more than a role and its text
            return None
        names = known | {"messages": messages, "add_generation_prompt": open_turn}
        context = template.environment.context_class(template.environment, names, template.name, template.blocks)
        return "".join(template.root_render_func(context))

    return render


def _remembering(sandbox: Any) -> Callable[[Any, str, Any], bool]:
    verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(holder: Any, name: str, value: Any) -> bool:
        if (key := (type(holder), name)) not in verdicts:
            verdicts[key] = type(sandbox).is_safe_attribute(sandbox, holder, name, value)
        return verdicts[key]

    return is_safe_attribute
