"""Rewrites a chat so that a template with the given capabilities shows all of it. No message is changed in place."""

from collections.abc import Callable

from spmd_rl.data.chat import PARTS, REASONING_KEYS, Message, Messages, Tools, thought_and_reply, without_keys
from spmd_rl.data.schemas import with_definitions_inlined
from spmd_rl.data.sectioned_calls import with_names_in_ids
from spmd_rl.data.template_capabilities import CallSupport, Capabilities, SystemSupport
from spmd_rl.data.tool_rounds import one_call_a_turn, order_results, split_into_rounds, with_call_ids
from spmd_rl.data.toolcalls import with_calls_spelled_out, with_tools_spelled_out


def is_plain(messages: Messages) -> bool:
    """Whether the user and the assistant only take turns, after at most one system message. Nearly all chats do."""
    is_users_turn = True
    for index, message in enumerate(messages):
        role = message["role"]
        if role == "system" and index == 0:
            continue
        expected_role = "user" if is_users_turn else "assistant"
        if role != expected_role or "tool_calls" in message:
            return False
        is_users_turn = not is_users_turn
    return True


def arrange_turns(messages: Messages, capabilities: Capabilities) -> Messages:
    """Split or join the assistant's turns, and put results in the order of their calls. A second pass does nothing."""
    if capabilities.needs_user_first:
        messages = _with_user_first(messages)
    if capabilities.joins_replies:
        messages = _join_where(messages, _are_one_reply)
    if capabilities.has_results_within_turn:
        messages = _with_text_before_calls(messages)
    arranged: Messages = []
    for tool_round in split_into_rounds(messages):
        turns = tool_round.calling_turns
        following = tool_round.following
        calls = [call for turn in turns for call in turn["tool_calls"]]
        needs_results_between_turns = len(turns) > 1 and capabilities.has_results_within_turn
        if len(calls) > 1 and (capabilities.takes_one_call or needs_results_between_turns):
            arranged += one_call_a_turn(turns, following)
        elif len(calls) > 1 and not capabilities.shows_ids:
            arranged += [*turns, *order_results(calls, following)]
        else:
            arranged += [*turns, *following]
    return arranged


def fit_tools(messages: Messages, tools: Tools, capabilities: Capabilities) -> tuple[Messages, Tools | None]:
    """Return the messages, and the tools that are still to be passed to the template."""
    if not capabilities.shows_tools:
        return with_tools_spelled_out(messages, tools), None
    if capabilities.hides_definitions:
        return messages, with_definitions_inlined(tools)
    return messages, tools


def fit_plain(messages: Messages, capabilities: Capabilities) -> Messages:
    """Fit what even a plain chat has: its reasoning, and the system message that opens it."""
    if capabilities.thought_key:
        messages = [_with_thought_apart(message, capabilities.thought_key, capabilities) for message in messages]
    if capabilities.system is not SystemSupport.ALWAYS and messages and messages[0]["role"] == "system":
        messages = _with_system_in_a_turn(messages, capabilities.system)
    return messages


def fit_roles(messages: Messages, capabilities: Capabilities) -> Messages:
    """Fit the calls and the roles of an arranged chat. Each turn of the assistant stays one turn."""
    if capabilities.calls is CallSupport.IGNORED:
        messages = with_calls_spelled_out(messages)
    elif capabilities.calls is not CallSupport.PLAIN:
        messages = with_call_ids(messages, only_short=capabilities.calls is CallSupport.WITH_SHORT_IDS)
    if capabilities.calls is CallSupport.WITH_NAMES_IN_IDS:
        messages = with_names_in_ids(messages)
    if capabilities.takes_one_system:
        messages = _join_pairs(messages, "system", "system")
    messages = _with_later_systems_as_user(messages, capabilities)
    if capabilities.joins_users:
        messages = _join_pairs(messages, "user", "user")
    if capabilities.refuses_user_after_result:
        messages = _join_pairs(messages, "tool", "user")
    return messages


def _with_user_first(messages: Messages) -> Messages:
    """Put an empty turn of the user before a greeting of the assistant."""
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            return [*messages[:index], {"role": "user", "content": ""}, *messages[index:]]
        if message["role"] != "system":
            break
    return messages


def _with_text_before_calls(messages: Messages) -> Messages:
    """Give the text of a calling turn a turn of its own, so that it stays before the calls and their results."""
    split: Messages = []
    for message in messages:
        if message["role"] == "assistant" and "tool_calls" in message and thought_and_reply(message)[1].strip():
            split.append(without_keys(message, "tool_calls"))
            split.append(without_keys(message, *REASONING_KEYS, PARTS) | {"content": ""})
        else:
            split.append(message)
    return split


def _are_one_reply(first: Message, second: Message) -> bool:
    """Whether two messages are turns of the assistant that one turn can hold, with its masks and in its order."""

    def settings(turn: Message) -> Message:
        return without_keys(turn, "content", "tool_calls", *REASONING_KEYS)

    if not first["role"] == second["role"] == "assistant" or settings(first) != settings(second):
        return False
    if PARTS in first or thought_and_reply(second)[0]:
        return False
    return "tool_calls" not in first or not second["content"]


def _join_pairs(messages: Messages, first_role: str, second_role: str) -> Messages:
    return _join_where(messages, lambda first, second: (first["role"], second["role"]) == (first_role, second_role))


def _join_where(messages: Messages, belong_together: Callable[[Message, Message], bool]) -> Messages:
    joined: Messages = []
    for message in messages:
        if not joined or not belong_together(joined[-1], message):
            joined.append(message)
            continue
        both = joined[-1] | {"content": _join_paragraphs(joined[-1]["content"], message["content"])}
        if "tool_calls" in message:
            both["tool_calls"] = [*both.get("tool_calls", ()), *message["tool_calls"]]
        joined[-1] = both
    return joined


def _join_paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def _with_later_systems_as_user(messages: Messages, capabilities: Capabilities) -> Messages:
    """Turn a system message within the chat into the user's, if the template does not show it.

    The same goes where it would end a reply: a model whose replies end at the next header never writes the system's.
    """
    fitted: Messages = []
    has_begun = False
    for message in messages:
        is_system = message["role"] == "system"
        ends_reply = has_begun and capabilities.ends_by_next_header and fitted[-1]["role"] == "assistant"
        if is_system and has_begun and (ends_reply or not capabilities.takes_later_system):
            fitted.append(message | {"role": "user"})
        else:
            fitted.append(message)
        has_begun = has_begun or not is_system
    return fitted


def _with_system_in_a_turn(messages: Messages, support: SystemSupport) -> Messages:
    """Move the system message into a turn of the user: the last if the template would put it there, else the first."""
    system, *rest = messages
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if not users or (support is SystemSupport.IF_USER_IS_LAST and rest[-1]["role"] == "user"):
        return messages
    index = users[-1] if support is SystemSupport.IF_USER_IS_LAST else users[0]
    rest[index] = rest[index] | {"content": _join_paragraphs(system["content"], rest[index]["content"])}
    return rest


def _with_thought_apart(message: Message, key: str, capabilities: Capabilities) -> Message:
    """Move an assistant's reasoning to this key."""
    if message["role"] != "assistant":
        return message
    thought, reply = thought_and_reply(message)
    if not thought.strip():
        return message
    bare = without_keys(message, *REASONING_KEYS)
    if "tool_calls" in message and capabilities.takes_text_or_thought:
        return bare | {"content": "", key: _join_paragraphs(thought.strip(), reply.strip())}
    return bare | {"content": reply.lstrip(), key: thought.strip()}
