"""Splits one sequence's text into reasoning, text and tool calls as it comes."""

from msgspec.structs import replace

from ...ipc.replies import Markup, Part, ReasoningPart, TextPart
from ...ipc.sequences import Finished, FinishReason, Generate
from ...ipc.text import FinishedText
from ..parsers.calls import CallReader
from ..parsers.families import syntax_named
from ..parsers.reasoning import CLOSE, OPEN, ReasoningReader
from ..parsers.stops import StopFinder
from ..tokens.vocabulary import Vocabulary
from .text_stream import TextStream


class ReplyParser:
    """Text passes the reasoning's reader, then the stop strings, then the calls' reader."""

    def __init__(self, markup: Markup, stop: tuple[str, ...] = ()) -> None:
        self.markers: tuple[str, ...] = (OPEN, CLOSE) if markup.reasoning else ()
        self.reasoning = ReasoningReader(markup.reasoning)
        self.stops = StopFinder(stop)
        self.may_stop = True
        self._parts: list[Part] = []
        self._splitting = self.reasoning.read(self._add_reasoning, self._find_stops)
        self._calls = None
        if markup.calls:
            syntax = syntax_named(markup.calls)
            self.markers += syntax.openers + syntax.other_markers
            self._calls = CallReader(syntax, markup.tools, self._parts)
            self._reading_calls = self._calls.read()

    @property
    def num_calls(self) -> int:
        """With one that is unfinished."""
        return self._calls.num_calls if self._calls else 0

    @property
    def has_calls(self) -> bool:
        return self._calls is not None and self._calls.is_whole

    def feed(self, text: str) -> list[Part]:
        self.reasoning.text += text
        next(self._splitting, None)
        parts = self._parts.copy()
        self._parts.clear()
        return parts

    def finish(self, text: str = "") -> list[Part]:
        self.reasoning.is_over = True
        parts = self.feed(text)
        if self._calls:
            self._calls.is_over = True
        self._add_answer(self.stops.held)
        return parts + self._parts

    def _add_reasoning(self, text: str) -> None:
        if text:
            self._parts.append(ReasoningPart(text))

    def _find_stops(self, text: str) -> None:
        if self.stops.found is None:
            self._add_answer(self.stops.feed(text) if self.may_stop else text)

    def _add_answer(self, text: str) -> None:
        if self._calls:
            self._calls.text += text
            next(self._reading_calls, None)
        elif text:
            self._parts.append(TextPart(text))


class ParsedStream(TextStream):
    """Stop strings are meant for the answer. Only one that spells a think tag sees the rest."""

    def __init__(self, vocabulary: Vocabulary, request: Generate, markup: Markup) -> None:
        stop = request.text.stop
        raw = tuple(each for each in stop if OPEN in each or CLOSE in each)
        super().__init__(vocabulary, replace(request, text=replace(request.text, stop=raw)))
        self._parser = ReplyParser(markup, tuple(each for each in stop if each not in raw))
        self._spelled = stop + self._parser.markers
        self.parts: list[Part] = []  # the latest token's, unless it brought only text
        self.num_reasoning_tokens = 0

    def push(self, token: int) -> str:
        parser, reasoning = self._parser, self._parser.reasoning
        is_past_reasoning = reasoning.has_reasoned and not reasoning.is_reasoning
        text = super().push(token)
        parser.may_stop = self._num_tokens > self._request.sampling.min_tokens
        parts = parser.feed(text)
        self.stop_string = self.stop_string or parser.stops.found
        if reasoning.has_reasoned and not is_past_reasoning:
            self.num_reasoning_tokens = self._num_tokens
        return self._plain_text(parts)

    def stop(self) -> FinishedText:
        return self._flush(super().stop())

    def end(self, finished: Finished) -> FinishedText:
        return self._flush(super().end(finished))

    def _flush(self, ended: FinishedText) -> FinishedText:
        ended.text = self._plain_text(self._parser.finish(ended.text))
        ended.parts, ended.has_calls = self.parts or None, self._parser.has_calls
        stop_string = self._parser.stops.found or ended.stop_string
        if ended.reason in ("stop", "length") and stop_string:
            ended.reason, ended.stop_string = self._stop_reason(), stop_string
        return ended

    def _stop_reason(self) -> FinishReason:
        if self._parser.num_calls:
            return "stop" if self._parser.has_calls else "length"
        return super()._stop_reason()

    def _plain_text(self, parts: list[Part]) -> str:
        texts = [part.text for part in parts if isinstance(part, TextPart)]
        self.parts = parts if len(texts) < len(parts) else []
        return "" if self.parts else "".join(texts)
