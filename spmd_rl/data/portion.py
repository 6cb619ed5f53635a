"""The steps from a row's content to token ids that prompts and examples share."""

from dataclasses import replace

from spmd_rl.data.chat import Chat, Malformed, Messages, Tools, Unusable
from spmd_rl.data.fields import Fields
from spmd_rl.data.picture_encoding import largest_text_id
from spmd_rl.data.picture_marks import files_in, with_files
from spmd_rl.data.questions import contains
from spmd_rl.data.readers import Row
from spmd_rl.data.row_formats import Content
from spmd_rl.data.row_settings import functions_of, refuse_unsupported_fields, switches_of, system_of, tools_of
from spmd_rl.data.template_omissions import lacks_reasoning
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.errors import UsageError


def prepare_content(row: Row, content: Content, system_prompt: str | None, tokenizer: Tokenizer) -> Content:
    """Return a row's content as a chat wherever it should be one, with the row's system message or `system_prompt`."""
    refuse_unsupported_fields(
        row.fields, row.spellings, bool(content.replies), tokenizer.sees_pictures, bool(row.pictures)
    )
    row_systems = system_of(row.fields, content)
    row_system = "\n\n".join(row_systems.values()) or None
    system = row_system or system_prompt
    prompt = content.prompt
    replies = content.replies

    if isinstance(prompt, str):
        wants_chat = system is not None or (content.is_question and tokenizer.has_chat_template)
        if not prompt or not wants_chat:
            return _prepare_raw_text(row, content, row_systems)
        prompt = [{"role": "user", "content": prompt}]
        replies = tuple([{"role": "assistant", "content": reply}] for reply in replies)
    if not tokenizer.has_chat_template:
        raise Malformed(
            "a chat or a system prompt needs a chat template, which the tokenizer lacks; "
            "name one with --model.chat-template, or use plain text"
        )

    opening_messages = prompt or replies[0]
    first = opening_messages[0]
    lacks_row_system = row_system is not None and not contains(first["content"], row_system)
    if system is not None and (first["role"] != "system" or lacks_row_system):
        prompt = [{"role": "system", "content": system}, *prompt]
    if prompt is content.prompt:
        return content
    return replace(content, prompt=prompt, replies=replies)


def chat_of(row: Row, messages: Messages, tools: Tools | None = None) -> Chat:
    """Make a chat of these messages with the row's switches. An environment's `tools` replace the row's."""
    fields = row.shown_fields
    tools = tools or tools_of(fields) or _find_unseen_functions(fields, messages)
    if row.pictures:
        messages = with_files(messages, [*row.pictures, *files_in(messages)])
    return Chat(messages, tools, switches_of(row.fields))


def check_ids(row: Row, ids: list[int], vocab_size: int) -> None:
    largest_id = largest_text_id(ids)
    if largest_id >= vocab_size:
        raise UsageError(
            f"{row.place}: token {largest_id} is outside the model's vocabulary of {vocab_size}; "
            "is --model.tokenizer the right one?"
        )


def find_alterations(chat: Chat | None, text: str, ids: list[int], tokenizer: Tokenizer) -> list[str]:
    """Say what a kept row has lost on its way from a chat, if it is one, to text and then to ids."""
    alterations = []
    if chat is not None and lacks_reasoning(chat, text):
        alterations.append("the chat template leaves out reasoning")
    if tokenizer.loses_characters(text, ids):
        alterations.append("the tokenizer cannot write some characters")
    return alterations


def _find_unseen_functions(fields: Fields, messages: Messages) -> Tools | None:
    """Return the row's `functions`, unless its system message describes them already."""
    functions = functions_of(fields)
    system = messages[0]["content"] if messages[0]["role"] == "system" else ""
    for tool in functions:
        schema = tool["function"]
        if schema["name"] not in system or not contains(system, str(schema.get("description") or "")):
            return functions
    return None


def _prepare_raw_text(row: Row, content: Content, row_systems: dict[str, str]) -> Content:
    if row_systems or row.fields.get("tools") or functions_of(row.fields):
        _check_written_out(row, content, row_systems)
    if not content.is_question:
        return content
    return replace(content, replies=tuple("\n" + reply for reply in content.replies))


def _check_written_out(row: Row, content: Content, row_systems: dict[str, str]) -> None:
    """Raw text has no place for a row's system message and tools, so it must contain them already."""
    text = "".join(str(part) for part in (content.prompt, *content.replies))
    try:
        tools = tools_of(row.fields) or []
    except Malformed:  # they are no schemas, and so not meant for a model
        tools = []
    needed = {name: [system.strip()] for name, system in row_systems.items()}
    needed["tools"] = [tool["function"]["name"] for tool in tools]
    needed["functions"] = [tool["function"]["name"] for tool in functions_of(row.fields)]
    for name, parts in needed.items():
        if any(part not in text for part in parts):
            raise Unusable(f"of raw text, which has no place for `{name}` (see --data.columns unused={name})")
