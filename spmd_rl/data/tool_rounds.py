"""Finds the call that each tool's result answers, and shows that by their order or by their ids."""

import hashlib
import re
from dataclasses import dataclass, field

from spmd_rl.data.chat import PARTS, REASONING_KEYS, Message, Messages, ToolCall, Unusable, without_keys

_UNMATCHED = "whose tool results cannot be matched with their calls"


@dataclass
class Round:
    calling_turns: Messages = field(default_factory=list)  # consecutive turns of the assistant with calls, if any
    following: Messages = field(default_factory=list)  # all up to the assistant's next turn


def split_into_rounds(messages: Messages) -> list[Round]:
    rounds = [Round()]
    for message in messages:
        is_calling = message["role"] == "assistant" and "tool_calls" in message
        if message["role"] == "assistant" and (rounds[-1].following or not is_calling):
            rounds.append(Round())
        if is_calling:
            rounds[-1].calling_turns.append(message)
        else:
            rounds[-1].following.append(message)
    return rounds


def one_call_a_turn(turns: Messages, following: Messages) -> Messages:
    """Give each call a turn of its own, followed by its result. A turn's text and reasoning go with its first call."""
    singles: Messages = []
    for turn in turns:
        first, *others = turn["tool_calls"]
        singles.append(turn | {"tool_calls": [first]})
        wordless = without_keys(turn, *REASONING_KEYS, PARTS)
        singles += [wordless | {"content": "", "tool_calls": [call]} for call in others]
    results = [message for message in following if message["role"] == "tool"]
    answers = _match_results([single["tool_calls"][0] for single in singles], results)
    if answers is None:
        raise Unusable(_UNMATCHED)
    arranged: Messages = []
    for index, single in enumerate(singles):
        arranged.append(single)
        if index in answers:
            arranged.append(answers[index])
    return arranged + [message for message in following if message["role"] != "tool"]


def order_results(calls: list[ToolCall], following: Messages) -> Messages:
    """Put the results in the order of their calls. Without ids, only its place says which call a result answers."""
    answers = _match_results(calls, [message for message in following if message["role"] == "tool"])
    if answers is None:
        return following
    ordered = (answers[index] for index in sorted(answers))
    return [next(ordered) if message["role"] == "tool" else message for message in following]


def with_ids_of(calls: list[ToolCall], following: Messages) -> Messages:
    """Give each result that answers one of these calls the call's own id, if it has one."""
    results = [message for message in following if message["role"] == "tool"]
    candidates_by_result = iter(_find_candidates(calls, results))
    with_ids = []
    for message in following:
        if message["role"] == "tool":
            candidates = next(candidates_by_result)
            if candidates and calls[candidates[0]].get("id"):
                message = message | {"tool_call_id": calls[candidates[0]]["id"]}
        with_ids.append(message)
    return with_ids


def with_call_ids(messages: Messages, only_short: bool) -> Messages:
    """Give every call an id that no other of its round has, and every result the id of its call."""
    rewritten: Messages = []
    open_calls: dict[str, ToolCall] = {}  # as they were given, by their new ids
    for tool_round in split_into_rounds(messages):
        if tool_round.calling_turns:
            open_calls = {}
        for turn in tool_round.calling_turns:
            calls = []
            for number, call in enumerate(turn["tool_calls"]):
                place = f"{len(rewritten)} {number} {call['function']}"
                call_id = _usable_id(call.get("id"), place, only_short)
                if call_id in open_calls:
                    call_id = _derive_id(place)
                open_calls[call_id] = call
                calls.append(call | {"id": call_id})
            rewritten.append(turn | {"tool_calls": calls})

        ids = list(open_calls)
        results = [message for message in tool_round.following if message["role"] == "tool"]
        candidates_by_result = iter(_find_candidates(list(open_calls.values()), results))
        for message in tool_round.following:
            if message["role"] == "tool":
                candidates = next(candidates_by_result)
                if candidates:
                    call_id = ids[candidates[0]]
                    del open_calls[call_id]
                else:
                    call_id = _usable_id(message.get("tool_call_id"), str(len(rewritten)), only_short)
                message = message | {"tool_call_id": call_id}
            rewritten.append(message)
    return rewritten


def _usable_id(call_id: object, place: str, only_short: bool) -> str:
    """Return the id if the template takes it. Else derive one from it, or from `place` if there is none."""
    if isinstance(call_id, str) and (not only_short or re.fullmatch(r"[A-Za-z0-9]{9}", call_id)):
        return call_id
    return _derive_id(str(call_id or place))


def _derive_id(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:9]


def _match_results(calls: list[ToolCall], results: Messages) -> dict[int, Message] | None:
    """Match results to the indices of calls. Return None if that would be a guess."""
    answers = {}
    for result, candidates in zip(results, _find_candidates(calls, results), strict=True):
        if not candidates or (len(candidates) > 1 and len(results) != len(calls)):
            return None
        answers[candidates[0]] = result
    return answers


def _find_candidates(calls: list[ToolCall], results: Messages) -> list[list[int]]:
    """List for each result the calls that it may answer, among those that no other has taken. It takes the first.

    Results with the id of a call choose first, and then those with the name of one.
    """
    ids = [call.get("id") for call in calls]
    names = [call["function"]["name"] for call in calls]

    def has_known_id(result: Message) -> bool:
        return bool(result.get("tool_call_id")) and result["tool_call_id"] in ids

    def precedence(number: int) -> tuple[bool, bool]:
        return not has_known_id(results[number]), results[number].get("name") not in names

    untaken = list(range(len(calls)))
    found: list[list[int]] = [[] for _ in results]
    for number in sorted(range(len(results)), key=precedence):
        result = results[number]
        named = [index for index in untaken if names[index] == result.get("name")]
        if has_known_id(result):
            with_id = [index for index in untaken if ids[index] == result["tool_call_id"]]
            found[number] = [index for index in with_id if index in named] or with_id
        elif result.get("name") in names:
            found[number] = named
        elif not (result.get("tool_call_id") and any(ids)):  # or it answers some other call
            found[number] = list(untaken)
        if found[number]:
            untaken.remove(found[number][0])
    return found
