"""Makes a template show a last turn's reasoning as the model would write it, in a reply to train or to continue."""

from dataclasses import replace

from spmd_rl.data.channel_format import THOUGHT_OPENER
from spmd_rl.data.chat import REASONING_KEYS, Chat, Message, Messages, Unusable, thought_and_reply, without_keys
from spmd_rl.data.template import KEPT_CLOSER, Template
from spmd_rl.data.template_capabilities import ENDS_IN_EMPTY_THOUGHT, MARK


def restore_think_openers(chat: Chat, template: Template) -> Chat:
    """A reply that was sampled after an open `<think>` has only `</think>`. Put the opener back if no template does."""
    if not any("</think>" in message["content"] for message in chat.messages):
        return chat
    messages = list(chat.messages)
    for index, message in enumerate(messages):
        content = message["content"]
        if message["role"] != "assistant" or "</think>" not in content or "<think>" in content:
            continue
        prompt = ""
        if index > 0:
            prompt = _render(chat, messages[:index], template, open_turn=True)
        with_reply = _render(chat, messages[: index + 1], template, open_turn=False)
        if prompt.rstrip().endswith("<think>") and not with_reply.startswith(prompt.rstrip()):
            messages[index] = message | {"content": prompt[prompt.rindex("<think>") :] + content}
    return replace(chat, messages=messages)


def keep_last_reasoning(chat: Chat, template: Template, thinks_on_a_channel: bool) -> Chat:
    """Some templates are meant for prompts, and cut the reasoning even from the last turn. Hide it from that cut."""
    *earlier, last = chat.messages
    thought, reply = thought_and_reply(last)
    if not thought.strip():
        return chat
    bare = without_keys(last, *REASONING_KEYS)
    if thinks_on_a_channel:  # such a model never writes <think>
        with_thought = [*earlier, bare | {"content": reply, "reasoning_content": MARK}]
        if THOUGHT_OPENER + MARK not in _render(chat, with_thought, template, open_turn=False):
            raise Unusable("whose reasoning the chat template does not put on the thought channel")
        return chat

    probe: Message
    if "</think>" in last["content"]:
        probe = bare | {"content": f"<think>{MARK}</think>{reply}"}
        content = last["content"]
    else:
        probe = bare | {"reasoning_content": MARK}
        content = f"<think>\n{thought.strip()}\n</think>\n\n{reply}"
    if MARK in _render(chat, [*earlier, probe], template, open_turn=False):  # the template keeps the reasoning
        return chat

    prompt = _render(chat, earlier, template, open_turn=True)
    before_reply = _text_before_reply(chat, bare, template)
    if prompt.rstrip().endswith("<think>") and before_reply.endswith("</think>"):
        bare["prefix"] = True  # DeepSeek-V3.1's template leaves the reasoning open only for such a turn
        before_reply = _text_before_reply(chat, bare, template)
    if ENDS_IN_EMPTY_THOUGHT.search(before_reply) and not prompt.rstrip().endswith("</think>"):
        content = _with_tagged_thought(last)  # which takes the place of that empty one
    elif before_reply.endswith("</think>"):  # the template itself closes the reasoning, so this row is not to think
        return chat
    if prompt.rstrip().endswith("<think>"):  # open the reasoning just as the model's prompts will
        content = content.split("<think>", 1)[-1].lstrip("\n")
        if not before_reply.endswith("<think>"):
            content = prompt[prompt.rindex("<think>") :] + content
    return replace(chat, messages=[*earlier, bare | {"content": content.replace("</think>", KEPT_CLOSER)}])


def _with_tagged_thought(turn: Message) -> str:
    """Return the turn's content, with its reasoning between both tags and no white space added."""
    content = turn["content"]
    if "</think>" not in content:
        thought, _ = thought_and_reply(turn)
        return f"<think>{thought}</think>{content}"
    if "<think>" not in content:
        return f"<think>{content}"
    return content


def _text_before_reply(chat: Chat, last: Message, template: Template) -> str:
    """Render the chat with another `last` turn, up to that turn's content."""
    with_mark = _render(chat, [*chat.messages[:-1], last | {"content": MARK}], template, open_turn=False)
    return with_mark.partition(MARK)[0].rstrip()


def _render(chat: Chat, messages: Messages, template: Template, open_turn: bool) -> str:
    """Render other messages with the tools and switches of `chat`."""
    return template.render(replace(chat, messages=messages), open_turn)
