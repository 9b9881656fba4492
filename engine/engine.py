"""One replica's engine, without its sockets: step N+1 is planned and launched while step N runs."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from typing import NoReturn

from ..ipc.calls import Call, CallAnswer, Wake
from ..ipc.sampling import Grammar, Sampling
from ..ipc.sequences import Abort, Generate, ReplicaStatus, Report, StepOutput
from .cache.pins.calls import Calls
from .cache.pins.maintenance import Upkeep
from .cache.pins.registry import Pins
from .cache.pins.store import Keeper
from .cache.pool import PagePool
from .cache.tiers.disk.index import Piece
from .cache.tiers.disk.model import KvModel
from .cache.tiers.disk.tier import Disk, DiskTier
from .cache.tiers.disk.transfer import Transfer
from .cache.tiers.loader import Loader
from .cache.tiers.saver import Saver
from .cache.tree import digest
from .scheduler.admission import Roster
from .scheduler.compiling import Compiling
from .scheduler.grammar import Compile
from .scheduler.in_flight import Flights
from .scheduler.out_of_memory import Shortage
from .scheduler.outputs import Ledger
from .scheduler.scheduler import Scheduler
from .scheduler.sequence import Computed, Sequence
from .step import Runner, is_out_of_memory
from .tasks import Tasks

Message = Generate | Abort | Report | Call | Wake
Receive = Callable[[bool], list[Message]]

_NOTHING = StepOutput()


@dataclass(frozen=True, kw_only=True)
class EngineContext:
    """All that an engine touches beside its runner. The defaults serve one that gets no calls."""

    answer: Callable[[CallAnswer], None] = lambda answer: None
    wake: Callable[[], None] = lambda: None  # makes a `Wake` arrive; called from any thread
    compile: Compile | None = None
    replica: int = 0
    is_only_rank: bool = False  # so no other is left waiting when a step fails here
    model: KvModel | None = None
    disk: Disk | None = None
    transfers: Executor = field(default_factory=lambda: ThreadPoolExecutor(2, "transfer"))
    clock: Callable[[], float] = time.time


class Engine:
    def __init__(self, runner: Runner, context: EngineContext | None = None) -> None:
        self.context = context = context or EngineContext()
        info, model = runner.info, context.model
        token_bytes = model.token_bytes if model else 1
        self.pool = pool = PagePool(info.num_pages, info.page_size, context.clock)
        self.pins = pins = Pins(pool)
        self.roster = Roster(pool, pins, info.num_slots)
        self.tasks = tasks = Tasks(context.wake)
        saver = Saver(info.page_size, token_bytes, tasks)
        self.disk = disk = DiskTier(context.disk, pool, tasks, saver) if context.disk else None
        self._loader = Loader(token_bytes, tasks, saver, disk)
        self._ledger = Ledger(self.roster, info.context_length)
        self._scheduler = Scheduler(info, self.roster, self._ledger, saver, self._loader)
        self._shortage = Shortage(info, self._scheduler, self.roster, self._ledger, context.clock)
        self._compiling = Compiling(context.compile, context.wake, self._ledger)
        keeper = Keeper(pool, pins, disk, self._compute)
        self._upkeep = Upkeep(keeper, pins, disk, tasks)
        transfer = Transfer(model, saver, context.transfers) if model else None
        self._calls = Calls(info, token_bytes, pool, pins, keeper, transfer, context.clock)
        self._own_ids = count(-1, -1)
        self._started_at = time.monotonic()
        self._flights = Flights(runner, self._scheduler)
        self._stalled = False  # the last turn found nothing to do

    @property
    def idle(self) -> bool:
        """Nothing is under way."""
        busy = self._ledger.sequences or self.tasks.num_unfinished or self._flights.latest
        return not (busy or self._upkeep.has_work)

    @property
    def can_sleep(self) -> bool:
        """Nothing can be done until a message comes or a pin expires."""
        if self.idle or not self._stalled:
            return self.idle
        return not (self.tasks.has_work or self._upkeep.has_work or self._compiling.has_work)

    def accept(self, message: Message) -> StepOutput | None:
        """Returns what the message brings on the spot, if anything: ends, or the status."""
        output = StepOutput()
        self._stalled = False
        if isinstance(message, Generate):
            sequence = Sequence(message, digest(message.cache.namespace))
            self._add(sequence, message.grammar, output)
            if sequence.reads_cache and not sequence.finished and not sequence.has_output:
                self.pins.count_hits(sequence.namespace, message.prompt)
        elif isinstance(message, Abort):
            self._ledger.abort(message.ids, output)
            self._compiling.tend(output)
        elif isinstance(message, Report):
            return StepOutput(status=self.status())
        elif not isinstance(message, Wake):
            self.tasks.spawn(self._answer(message))
        return output if output.finished else None

    def advance(self) -> StepOutput | None:
        """Launch the next step, then wait for the one before it and return what that produced.

        For the sake of drafts, the wait may come first.
        """
        output = StepOutput()
        try:
            self._advance(output)
        except Exception as error:
            # Calls and file work may hold pages that the step spoilt: only a new process is safe.
            can_go_on = self.context.is_only_rank and not self.tasks.num_unfinished
            if not (can_go_on and self._flights.has_failed and is_out_of_memory(error)):
                raise
            self._shortage.start_over(self._flights.give_up(output), output)
            self._stalled = False
        self._shortage.tend(output)
        return None if output == _NOTHING else output

    def status(self) -> ReplicaStatus:
        pool, size = self.pool, self.pool.page_size
        num_waiting = len(self.roster.waiting) + len(self._compiling)
        return ReplicaStatus(
            replica=self.context.replica,
            started_at=self._started_at,
            num_running=len(self._ledger.sequences) - num_waiting,
            num_waiting=num_waiting,
            running_tokens=(pool.num_pages - pool.num_available - pool.num_pinned) * size,
            pinned_tokens=pool.num_pinned * size,
            cached_tokens=pool.num_cached * size,
            free_tokens=len(pool.free) * size,
            disk_bytes=self.disk.index.num_bytes if self.disk else 0,
            max_disk_bytes=self.disk.index.max_bytes if self.disk else 0,
            num_preemptions=self.roster.num_preemptions,
            num_prefilled_tokens=self._ledger.num_prefilled_tokens,
            num_restored_tokens=self._loader.num_restored_tokens,
        )

    def _advance(self, output: StepOutput) -> None:
        flights, previous = self._flights, self._flights.latest
        is_ahead = previous is not None and not self._scheduler.waits_for(previous)
        if previous and not is_ahead:
            flights.land(output)
        self._upkeep.tend(self.context.clock())
        self.tasks.run()
        self._compiling.tend(output)
        if step := self._scheduler.plan(output, is_ahead):
            flights.launch(step)
        if is_ahead:
            flights.land(output)
        if step:
            flights.constrain()
        self._stalled = not (previous or step or self.roster.may_admit)

    def _add(self, sequence: Sequence, grammar: Grammar | None, output: StepOutput) -> None:
        self._ledger.open(sequence, output)
        if sequence.finished:
            return
        if grammar is None:
            self._ledger.start(sequence, output)
        else:
            self._compiling.add(sequence, grammar, output)

    async def _answer(self, call: Call) -> None:
        self.context.answer(await self._calls.answer(call))

    def _compute(
        self, namespace: str, tokens: list[int], user: str, imported: list[Piece]
    ) -> Future[Computed]:
        # The one token that it draws shows whether the KV is finite.
        request = Generate(
            id=next(self._own_ids), prompt=tokens, max_tokens=1, sampling=Sampling(), user=user
        )
        sequence = Sequence(request, namespace)
        sequence.outcome, sequence.imported = Future(), imported
        self._add(sequence, None, StepOutput())
        return sequence.outcome


def run(
    engine: Engine, receive: Receive, send: Callable[[Generate | StepOutput], None]
) -> NoReturn:
    """Serve for ever. `receive(block)` returns all waiting messages, at least one if `block`."""
    reported = None
    while True:
        for message in _sleep(engine, receive) if engine.can_sleep else receive(False):
            if isinstance(message, Generate):
                send(message)
            if output := engine.accept(message):
                send(output)
        output = engine.advance()
        if (status := engine.status()) != reported:
            output = output or StepOutput()
            output.status = reported = status
        if output:
            send(output)


def _sleep(engine: Engine, receive: Receive) -> list[Message]:
    """Until a message comes, which an alarm sees to when a pin expires."""
    if (expiry := engine.pins.next_expiry) is None:
        return receive(True)
    seconds = min(expiry - engine.context.clock(), threading.TIMEOUT_MAX)
    alarm = threading.Timer(seconds, engine.context.wake)
    alarm.start()
    try:
        return receive(True)
    finally:
        alarm.cancel()


def drain(
    runner: Runner, requests: list[Generate], compile: Compile | None = None
) -> Iterator[StepOutput]:
    """Run `requests` to their ends, starting from an empty cache."""
    engine = Engine(runner, EngineContext(compile=compile))
    for request in requests:
        if output := engine.accept(request):
            yield output
    while not engine.idle:
        if output := engine.advance():
            yield output
