"""Adds a model's reply and the next turn to a conversation's messages."""

from ..client.exchange import Message, message


def continued(
    messages: list[Message], reasoning: str, answer: str, turn: list[Message]
) -> list[Message]:
    """An agent's turn begins with a made-up reply, which takes in the words of the real one."""
    reply, *rest = turn
    if reply["role"] != "assistant":
        return [*messages, message("assistant", answer), *turn]
    if "tool_calls" in reply:  # some templates refuse a call that has both
        words = {"reasoning_content": reasoning} if reasoning else {"content": answer}
        return [*messages, reply | words, *rest]
    earlier = [{k: v for k, v in each.items() if k != "reasoning_content"} for each in messages]
    return [*earlier, message("assistant", answer) if answer.strip() else reply, *rest]
