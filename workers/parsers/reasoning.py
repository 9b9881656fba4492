"""Tells a reply's reasoning from its answer."""

from typing import NamedTuple

from ...ipc.prompts import Chat
from ...ipc.replies import ReasoningStart
from .lark import Lark
from .scanner import Emit, Scanner, Wait

TAIL_CHARACTERS = 64  # of a prompt, in which a last marker is looked for


class ThinkBlock(NamedTuple):
    """The markers around a reply's reasoning."""

    open: str
    close: str

    def appears_in(self, text: str) -> bool:
        return self.open in text or self.close in text

    def find_start(self, chat: Chat, rendered: str, always_thinks: bool) -> ReasoningStart | None:
        """Where the reply to a prompt starts. None if the prompt leaves no room for reasoning."""
        if chat.continue_final_message and (begun := chat.messages[-1]["content"]):
            return "continued" if begun.rfind(self.open) > begun.rfind(self.close) else None
        tail = rendered[-TAIL_CHARACTERS:].rstrip()
        if tail.endswith(self.close):
            return None
        return "opened" if always_thinks or tail.endswith(self.open) else "possible"

    def close_in(self, rendered: str, always_thinks: bool) -> str:
        """Closes the block in a prompt, to turn thinking off where the template has no switch."""
        tail = rendered[-TAIL_CHARACTERS:].rstrip()
        if always_thinks and not tail.endswith(self):
            return f"{rendered}{self.open}\n\n{self.close}\n\n"
        return f"{rendered}\n{self.close}\n\n" if tail.endswith(self.open) else rendered

    def rule(self, lark: Lark, start: ReasoningStart) -> str:
        """The grammar of all that may come ahead of the answer."""
        thought = lark.rule(lark.until(self.close), r"/\n{1,2}/?")
        if start != "possible":
            return thought
        opening = lark.marker(self.open) if lark.is_token(self.open) else lark.lazy(self.open, '""')
        return f"({opening} {thought})?"


class ReasoningReader(Scanner):
    def __init__(self, block: ThinkBlock, start: ReasoningStart | None) -> None:
        super().__init__()
        self._block, self._start = block, start
        self.is_reasoning = start in ("opened", "continued")
        self.has_reasoned = self.is_reasoning

    def read(self, reasoning: Emit, answer: Emit) -> Wait[None]:
        """The newlines around the markers are dropped, since templates write their own."""
        if self._start in ("possible", "opened") and (yield from self.take(self._block.open)):
            self.is_reasoning = self.has_reasoned = True
        if self.is_reasoning:
            if self._start != "continued":
                yield from self.take_all("\n")
            if not (yield from self.copy_until((self._block.close,), reasoning, padding="\n")):
                return
            self.is_reasoning = False
            yield from self.take_all("\n")
        yield from self.copy_until((), answer)
