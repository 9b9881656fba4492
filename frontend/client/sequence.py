"""The frontend's record of one sequence, from which a new worker can carry it on."""

from dataclasses import dataclass

from msgspec.structs import replace

from ...ipc.sequences import Generate
from ...ipc.text import FinishedText, PrefilledText
from ..errors import ApiError
from ..stats.record import Timeline
from .generation import Event, FinishReason, Generation, Progress

CLEARING_TOKENS = 8  # a sequence that gets this far after a crash did not cause it


@dataclass(slots=True, eq=False)
class OpenSequence:
    request: Generate  # as first made: its id tells the order of arrival
    generation: Generation
    choice: int
    timeline: Timeline  # with the id and the replica that it has now
    was_sent: bool = False
    num_processed: int = -1  # of the prompt, as last reported
    _num_strikes: int = 0
    _cleared_at: int = 0  # tokens of output

    @property
    def num_strikes(self) -> int:
        """The crashes that it has been through since it last made progress."""
        return self._num_strikes if len(self.output) < self._cleared_at else 0

    @property
    def output(self) -> list[int]:
        return self.generation.choices[self.choice].output

    def strike(self) -> None:
        self._num_strikes = self.num_strikes + 1
        self._cleared_at = len(self.output) + CLEARING_TOKENS

    def message(self, epoch: int) -> Generate:
        id, replica = self.timeline.id, self.timeline.replica
        return replace(self.request, id=id, output=self.output, replica=replica, epoch=epoch)

    def report_progress(self, num_processed: int, now: float) -> None:
        """It never goes back, even when the prompt is computed again."""
        timeline = self.timeline
        is_wanted = self.generation.reports_progress and timeline.counts_prompt
        if is_wanted and num_processed > self.num_processed:
            self.num_processed = num_processed
            time_ms = round(1000 * (now - (timeline.launched_at or now)))
            total, cache = timeline.num_prompt_tokens, timeline.num_cached_tokens
            progress = Progress(total, cache, num_processed, time_ms)
            self.generation.add(Event(self.choice, "", progress=progress))

    def start(self, started: PrefilledText, now: float) -> None:
        self.report_progress(self.timeline.num_prompt_tokens, now)
        if self.timeline.counts_prompt:
            self.generation.num_cached_tokens += self.timeline.num_cached_tokens
        if started.echo or started.logprobs:
            self.generation.add(Event(self.choice, started.echo, started.logprobs))

    def end(self, ended: FinishedText, context_length: int) -> None:
        choice = self.generation.choices[self.choice]
        choice.stop_string = ended.stop_string
        if ended.reason == "stop":
            choice.ending = "end_token" if ended.stop_string is None else "stop_string"
            self._add_last(ended, "tool_calls" if ended.has_calls else "stop")
        elif ended.stop_string is not None:  # it cut a format or a call short
            choice.ending = "stop_string"
            self._add_last(ended, "length")
        elif ended.reason == "length":
            choice.ending = "limit"
            # The scheduler ends a sequence early if the pool has no more room for it.
            choice.is_context_full = (
                len(choice.output) < self.request.max_tokens
                or len(choice.prompt) + len(choice.output) >= context_length
            )
            self._add_last(ended, "length")
        else:
            message = f"Generation failed: {ended.error or 'aborted'}"
            self.generation.fail(ApiError(400 if ended.is_invalid else 500, message))

    def _add_last(self, ended: FinishedText, reason: FinishReason) -> None:
        event = Event(self.choice, ended.text, None, reason)
        if ended.parts:
            event.set_parts(ended.parts)
        self.generation.add(event)
