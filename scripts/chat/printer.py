"""Shows one reply as it arrives."""

from ..client.exchange import Exchange
from ..client.terminal import Terminal


class ReplyPrinter:
    """Only the answer goes to standard output, so that a pipe gets nothing else."""

    def __init__(self, terminal: Terminal) -> None:
        self.answer = ""
        self._terminal = terminal
        self._is_reasoning = False
        self._is_in_line = False

    def add(self, reasoning: str, answer: str) -> None:
        if reasoning:
            self._show(reasoning, is_reasoning=True)
        if answer:
            self.answer += answer
            self._show(answer, is_reasoning=False)

    def end_line(self) -> None:
        if self._is_in_line:
            self._terminal.stream("\n", self._is_reasoning)
            self._is_in_line = False

    def _show(self, text: str, is_reasoning: bool) -> None:
        if is_reasoning != self._is_reasoning:
            self.end_line()
        self._is_reasoning, self._is_in_line = is_reasoning, not text.endswith("\n")
        self._terminal.stream(text, is_reasoning)


def timing(exchange: Exchange) -> str:
    about = "" if exchange.has_usage else "about "
    cached = f" ({exchange.cached_tokens} cached)" if exchange.cached_tokens else ""
    parts = [f"first token after {exchange.ttft:.2f} s"]
    if exchange.tpot:
        parts.append(f"{about}{1 / exchange.tpot:.1f} tokens/s")
    parts.append(f"{about}{exchange.prompt_tokens} in{cached}, {exchange.output_tokens} out")
    if exchange.finish_reason == "length":
        parts.append("cut off by -n or a full context")
    return f"[{'; '.join(parts)}]"
