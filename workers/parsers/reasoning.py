"""The think block: where a reply stands in it, and how it is told from the answer."""

from ...ipc.prompts import Chat
from ...ipc.replies import ReasoningStart
from .scanner import Emit, Scanner, Wait

OPEN, CLOSE = "<think>", "</think>"


def find_start(chat: Chat, rendered: str, always_thinks: bool) -> ReasoningStart | None:
    """None if the prompt leaves no room for reasoning."""
    if chat.continue_final_message and (begun := chat.messages[-1]["content"]):
        return "continued" if begun.rfind(OPEN) > begun.rfind(CLOSE) else None
    tail = rendered[-64:].rstrip()
    if tail.endswith(CLOSE):
        return None
    return "opened" if always_thinks or tail.endswith(OPEN) else "possible"


def close_block(rendered: str, always_thinks: bool) -> str:
    """Turns thinking off under a template that has no switch for it."""
    tail = rendered[-64:].rstrip()
    if always_thinks and not tail.endswith((OPEN, CLOSE)):
        return f"{rendered}{OPEN}\n\n{CLOSE}\n\n"
    return f"{rendered}\n{CLOSE}\n\n" if tail.endswith(OPEN) else rendered


class ReasoningReader(Scanner):
    def __init__(self, start: ReasoningStart | None) -> None:
        super().__init__()
        self._start = start
        self.is_reasoning = start in ("opened", "continued")
        self.has_reasoned = self.is_reasoning

    def read(self, reasoning: Emit, answer: Emit) -> Wait[None]:
        """The newlines around the markers are dropped, since templates write their own."""
        if self._start in ("possible", "opened") and (yield from self.take(OPEN)):
            self.is_reasoning = self.has_reasoned = True
        if self.is_reasoning:
            if self._start != "continued":
                yield from self.take_all("\n")
            if not (yield from self.copy_until((CLOSE,), reasoning, padding="\n")):
                return
            self.is_reasoning = False
            yield from self.take_all("\n")
        yield from self.copy_until((), answer)
