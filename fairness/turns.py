"""Divides time between parties that wait for it: the one that has had the least goes next."""

from collections import deque
from collections.abc import Iterable
from typing import Generic, TypeVar

Party = TypeVar("Party")
Job = TypeVar("Job")


class Turns(Generic[Party]):
    """Counts what each party has been served. Time spent idle earns no credit."""

    def __init__(self) -> None:
        self._floor = 0.0  # what the party that was served last had had by then
        self._served: dict[Party, float] = {}  # of those who may be above the floor
        self._sweep_at = 0

    def first(self, waiting: Iterable[Party]) -> Party:
        """Of equals, the earliest in `waiting`."""
        return min(waiting, key=self.served)

    def served(self, party: Party) -> float:
        return max(self._served.get(party, 0.0), self._floor)

    def start(self, party: Party, cost: float) -> None:
        """The party has its turn. `cost` may be a guess, which `charge` corrects."""
        self._floor = self.served(party)
        self.charge(party, cost)
        if len(self._served) > self._sweep_at:
            self._served = {p: had for p, had in self._served.items() if had > self._floor}
            self._sweep_at = 2 * len(self._served)

    def charge(self, party: Party, cost: float) -> None:
        self._served[party] = self.served(party) + cost


class FairQueue(Generic[Party, Job]):
    """Each party's jobs in the order of their arrival, and the parties by `Turns`."""

    def __init__(self) -> None:
        self.turns: Turns[Party] = Turns()
        self._lines: dict[Party, deque[Job]] = {}  # the party that has waited longest first

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, party: Party, job: Job) -> None:
        self._lines.setdefault(party, deque()).append(job)

    def remove(self, party: Party, job: Job) -> None:
        self._lines[party].remove(job)
        if not self._lines[party]:
            del self._lines[party]

    def peek(self) -> tuple[Party, Job]:
        party = self.turns.first(self._lines)
        return party, self._lines[party][0]

    def pop(self, cost: float) -> tuple[Party, Job]:
        """Takes out what `peek` gives, and starts its party's turn."""
        party, job = self.peek()
        self.remove(party, job)
        if party in self._lines:
            self._lines[party] = self._lines.pop(party)
        self.turns.start(party, cost)
        return party, job
