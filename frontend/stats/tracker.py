"""Times every request of every API, from the replies as the listen loop hears them."""

from ...ipc.sequences import EngineInfo, SequenceId
from ...ipc.text import StepText
from .record import Record, Timeline


class Tracker:
    def __init__(self, num_replicas: int) -> None:
        self._timelines: dict[SequenceId, Timeline] = {}

    def on_ready(self, engine: EngineInfo, now: float) -> None:
        self.ready_at = now

    def admit(self, record: Record, now: float) -> None:
        record.queued_at = now
        self._timelines |= {timeline.id: timeline for timeline in record.timelines}

    def release(self, record: Record) -> None:
        for timeline in record.timelines:
            self._timelines.pop(timeline.id, None)

    def on_step(self, step: StepText, now: float) -> None:
        find = self._timelines.get
        for launched in step.launched:
            if timeline := find(launched.id):
                timeline.launched_at = launched.time
                timeline.num_cached_tokens = launched.num_cached_tokens
        for started in step.started:
            if timeline := find(started.id):
                timeline.num_cached_tokens = started.num_cached_tokens
                timeline.first_at = timeline.last_at = now
        for id in step.ids:
            if timeline := find(id):
                timeline.num_tokens += 1
                timeline.last_at = now
