"""Rearranges a conversation for a chat template that would refuse it, or drop a part of it."""

from collections.abc import Iterator
from itertools import groupby, takewhile

from ...ipc.prompts import Message
from ..parsers.reasoning import ThinkBlock
from .generic_tools import SYSTEM_ROLES, Json


def one_system_message(messages: list[Message]) -> list[Message]:
    """Joins those at the start. A later one becomes the user's, which keeps the prefix cached."""
    first = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    rest: list[Message] = [
        {**message, "role": "user"} if message["role"] in SYSTEM_ROLES else message
        for message in messages[len(first) :]
    ]
    text = "\n\n".join(message["content"] for message in first)
    return [{**first[0], "content": text}, *rest] if first else rest


def without_system_role(turns: list[Json]) -> list[Json]:
    """Makes system text part of the user's turn beside it, since roles may have to alternate."""
    joined: list[Json] = []
    for is_users, group in groupby(turns, lambda turn: turn["role"] in ("user", *SYSTEM_ROLES)):
        run = list(group)
        if is_users and any(turn["role"] != "user" for turn in run):
            text = "\n\n".join(turn["content"] for turn in run if turn["content"])
            run = [run[-1] | {"role": "user", "content": text}]
        joined += run
    return joined


def with_reasoning_apart(message: Message, think: ThinkBlock) -> Message:
    """Takes a think block out of an assistant's text, where control tokens cannot stand."""
    if message["role"] != "assistant" or "reasoning_content" in message:
        return message
    reasoning, content = think.split(message["content"])
    if content == message["content"]:
        return message
    return {**message, "reasoning_content": reasoning, "content": content}


def with_answers(messages: list[Message]) -> Iterator[Message]:
    """Adds an answer between a result and the user's next message, where roles must alternate."""
    is_unanswered = False
    for message in messages:
        if is_unanswered and message["role"] == "user":
            yield Message(role="assistant", content=" ")  # some refuse an empty one
        yield message
        is_unanswered = message["role"] == "tool" or "tool_calls" in message


def one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Splits a turn of several calls, so that each follows the result of the one before."""
    later: list[Message] = []
    for message in _results_in_order(messages):
        if message["role"] != "tool":
            yield from later
            calls = message.get("tool_calls", [])
            later = [Message(role="assistant", content="", tool_calls=[c]) for c in calls[1:]]
            yield {**message, "tool_calls": calls[:1]} if calls else message
        else:
            yield message
            if later:
                yield later.pop(0)
    yield from later


def _results_in_order(messages: list[Message]) -> Iterator[Message]:
    """In that of their calls, since only its place will tell which call a result answers."""
    places: dict[str | None, int] = {}
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if not are_results:
            places = {call.id: place for place, call in enumerate(run[-1].get("tool_calls", ()))}
        elif all(result.get("tool_call_id") in places for result in run):
            run.sort(key=lambda result: places[result.get("tool_call_id")])
        yield from run
