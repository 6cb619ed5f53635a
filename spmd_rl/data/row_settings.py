"""Reads what a row of any format may have beside its prompt and its replies: tools, a system message and switches."""

from spmd_rl.data.chat import Malformed, Tools, Value, as_tools, holds_something
from spmd_rl.data.fields import (
    GYM,
    UNUSED,
    Fields,
    Spellings,
    advise_renaming,
    first_filled,
    is_filled,
    parse_structure,
    read_text,
)
from spmd_rl.data.media import media_columns, picture_columns
from spmd_rl.data.questions import contains, find_column, get_column, restore_list
from spmd_rl.data.row_formats import Content, join_texts

_TOKEN_WEIGHTS = ("loss_mask", "completion_mask", "assistant_masks", "loss_multiplier")
_BOOLS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


def is_bad_example(fields: Fields) -> bool:
    """TRL's unpaired rows look like SFT rows, but those labelled false are answers to avoid."""
    label = fields.get("label")
    return "completion" in fields and label is not None and not read_bool(label, "label")


def tools_of(fields: Fields) -> Tools | None:
    request = fields.get(GYM)
    if isinstance(request, dict):
        return as_tools(request.get("tools"))
    return as_tools(fields.get("tools"))


def functions_of(fields: Fields) -> Tools:
    """Return the schemas in OpenAI's older `functions`. Other data sets keep code or names in such a column."""
    schemas = restore_list("functions", get_column(fields, "functions"))
    if not isinstance(schemas, list):
        return []
    try:
        tools = as_tools(schemas) or []
    except Malformed:
        return []
    return [tool for tool in tools if not tool["function"].keys().isdisjoint(("parameters", "description"))]


def system_of(fields: Fields, content: Content) -> dict[str, str]:
    """Return the system messages that a row has outside its chat, by the names of their fields."""
    request = fields.get(GYM)
    if isinstance(request, dict):
        if is_filled(request, "instructions"):
            return {"system": read_text(request["instructions"], "instructions")}
        return {}
    texts = {}
    if is_filled(fields, "system"):
        texts["system"] = read_text(fields["system"], "system")
    name = find_column(fields, "system_prompt")  # OpenOrca's, which sets made from it keep beside the finished text
    if name and isinstance(fields[name], str) and holds_something(fields[name]):
        shown = [*texts.values(), join_texts(content.prompt), *[join_texts(reply) for reply in content.replies]]
        if not contains("\n".join(shown), fields[name]):
            texts[name] = fields[name]
    return texts


def switches_of(fields: Fields) -> dict[str, Value]:
    """Return the keywords that a row has for the chat template."""
    keywords = fields.get("chat_template_kwargs") or {}
    if isinstance(keywords, str):
        keywords = parse_structure("chat_template_kwargs", keywords)
    if not isinstance(keywords, dict):
        raise Malformed(f"`chat_template_kwargs` must be an object, not {keywords!r:.80}")
    switches = {name: value for name, value in keywords.items() if value is not None}
    if "enable_thinking" in switches:
        switches["enable_thinking"] = read_bool(switches["enable_thinking"], "enable_thinking")
    elif is_filled(fields, "enable_thinking"):
        switches["enable_thinking"] = read_bool(fields["enable_thinking"], "enable_thinking")
    return switches


def refuse_unsupported_fields(
    fields: Fields, spellings: Spellings, is_trained: bool, sees_pictures: bool, has_pictures: bool
) -> None:
    """Refuse the fields that another trainer would act on, and we would not."""
    media = [name for name in media_columns(fields, has_pictures) if not name.startswith(UNUSED)]
    if media and sees_pictures:
        media = [name for name in media if name not in picture_columns(fields)]
        if media:
            cause = "the model sees no sound or video, and pictures only under `images` (--data.columns images=COLUMN)"
            raise _unsupported_error(media, spellings, cause)
    if media:
        raise _unsupported_error(
            media, spellings, "the model would see the text alone, with no picture, sound or video"
        )
    if not is_trained:
        return
    name = first_filled(fields, *_TOKEN_WEIGHTS)
    if name and not (name == "loss_multiplier" and fields[name] == 1):
        raise _unsupported_error([name], spellings, "tokens have no masks or weights of their own")


def read_bool(value: object, name: str) -> bool:
    """Read the field `name` as true or false, in any of the ways in which a table spells those."""
    result = _BOOLS.get(str(value).strip().lower())
    if result is None:
        raise Malformed(f"`{name}` must be true or false, not {value!r:.80}")
    return result


def _unsupported_error(names: list[str], spellings: Spellings, cause: str) -> Malformed:
    name_in_file = {ours: in_file for in_file, ours in spellings}
    names = [name_in_file.get(name, name) for name in names]
    return Malformed(
        f"`{names[0]}` is not supported: {cause}. To train without it, rename it: {advise_renaming(names)}"
    )
