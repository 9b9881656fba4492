"""Holds the work of a worker that is gone, and hands it to the one that takes its place."""

from ...ipc.calls import Declined, Prepare
from ...ipc.channels import DETOKENIZER, Sender
from ..client.calls import Calls
from ..client.pins import Pins
from ..client.schedulers import Schedulers
from ..client.tokenizers import Tokenizers


class Outages:
    """A worker is known by its inbox, and a replica by that of its rank 0."""

    def __init__(
        self,
        senders: dict[str, Sender],
        replicas: list[str],
        schedulers: Schedulers,
        calls: Calls,
        pins: Pins,
        tokenizers: Tokenizers,
    ) -> None:
        self.down: dict[str, str] = {}  # what the operator calls each
        self.heard: set[str] = set()  # those that have shown progress
        self._senders = senders
        self._replicas = {inbox: replica for replica, inbox in enumerate(replicas)}
        self._schedulers = schedulers
        self._calls = calls
        self._pins = pins
        self._tokenizers = tokenizers

    def begin(self, inbox: str, name: str) -> bool:
        """Returns whether the worker was running only a request that is suspected of crashes."""
        if inbox in self.down:  # it died during its restart, which is no request's fault
            return False
        self.down[inbox] = name
        if (replica := self._replicas.get(inbox)) is not None:
            self._calls.suspend(replica)
            return self._schedulers.suspend(replica)
        if inbox == DETOKENIZER:
            return self._schedulers.suspend_all()
        return self._tokenizers.suspend(self._senders[inbox])

    def drop_mail(self, inbox: str) -> None:
        """Between the old process's end and the new one's start."""
        self._senders[inbox].reset()

    async def end(self, inbox: str, system_prompt: list[int]) -> str | None:
        """Once the new process is ready. Returns what went wrong."""
        if (replica := self._replicas.get(inbox)) is not None:
            pins = self._pins.records(replica)
            answer = await self._calls.ask(lambda id: Prepare(id, system_prompt, pins), replica)
            if isinstance(answer, Declined):
                return answer.message
            self._calls.resume(replica)
            self._schedulers.resume(replica)
        elif inbox == DETOKENIZER:
            self._schedulers.resume_all()
        else:
            self._tokenizers.resume(self._senders[inbox])
        del self.down[inbox]
        return None

    def has_work(self, inbox: str) -> bool:
        if (replica := self._replicas.get(inbox)) is not None:
            return bool(self._schedulers.num_open(replica)) or self._calls.has_work(replica)
        if inbox == DETOKENIZER:
            return any(map(self._schedulers.num_open, self._replicas.values()))
        return self._tokenizers.has_work(self._senders[inbox])

    def probe(self, inbox: str) -> None:
        self._senders[inbox].probe()

    def take_heard(self) -> set[str]:
        """An answer counts too, since a probe waits behind all the work that came before it."""
        heard, self.heard = self.heard, set()
        answered = self._tokenizers.take_heard()
        return heard | {inbox for inbox, sender in self._senders.items() if sender in answered}
