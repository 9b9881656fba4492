"""The interface through which statistics and their like watch the client."""

from collections.abc import Mapping

from ...ipc.sequences import EngineInfo, FinishReason, SequenceId
from ...ipc.text import StepText
from .generation import Generation
from .sequence import ClientSequence

SentSequences = Mapping[SequenceId, tuple[ClientSequence, Generation]]


class Observer:
    """Each call comes after the change that it tells of. An observer only reads."""

    def on_ready(self, engine: EngineInfo, now: float) -> None:
        """The model is loaded, and requests are taken."""

    def on_submit(self, generation: Generation) -> None:
        """A request was accepted."""

    def on_step(self, step: StepText, sent: SentSequences, now: float) -> None:
        """A step's output has arrived. Any id that is not in `sent` is stale."""

    def on_finish(
        self, sequence: ClientSequence, generation: Generation, reason: FinishReason, now: float
    ) -> None:
        """Comes once for each sequence."""

    def on_close(self, generation: Generation, now: float) -> None:
        """Comes once for each request, when its last sequence has finished."""

    def on_restart(self) -> None:
        """A worker is being replaced."""

    def on_down(self, replica: int) -> None:
        """A replica is gone, with all that its pool held."""

    def on_held(self, count: int) -> None:
        """This many sequences now wait for a worker to come back."""

    def on_replay(self, sequence: ClientSequence) -> None:
        """A sequence was sent again, after another worker had it."""
