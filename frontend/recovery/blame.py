"""Works out whose fault each crash was, and bars a tenant whose requests keep causing them.

The requests that a worker had when it died are that crash's witnesses. Each ends up cleared, by
getting past it; convicted, by crashing a worker alone; or unproven, if it ends before either.
"""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from ..errors import ApiError

WINDOW_SECONDS = 600.0
MAX_CULPRITS = 2  # of one tenant within the window. One may be any of its users' bad luck.
BAR_SECONDS = 600.0  # doubles each time
MAX_DOUBLINGS = 3
SECONDS_TO_FORGIVE = 24 * 3600.0

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Crash:
    at: float
    uncleared: Counter[str] = field(default_factory=Counter)  # its witnesses, by tenant
    unproven: set[str] = field(default_factory=set)  # the tenants of such witnesses
    is_explained: bool = False

    @property
    def is_the_workers_fault(self) -> bool:
        """So far as is known now: no request can have caused it."""
        return not +self.uncleared


@dataclass
class _Record:
    convicted_at: float = -math.inf
    num_culprits: int = 0  # each within a window of the one before
    num_bars: int = 0
    barred_until: float = -math.inf


class Blame:
    """A witness is any object that stands for one request's work, until its verdict."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.max_unproven = 10  # crashes within the window, for one tenant
        self.name_of: Callable[[str], str] = repr  # a tenant, for the log
        self.witnesses: dict[Hashable, tuple[str, list[Crash]]] = {}
        self._clock = clock
        self._crashes = [Crash(-math.inf)]
        self._records: defaultdict[str, _Record] = defaultdict(_Record)
        self._newly_barred: set[str] = set()

    def on_crash(self) -> Crash:
        """Its witnesses are to be added next."""
        self._crashes = [*self._recent(), Crash(self._clock())]
        return self._crashes[-1]

    def add_witness(self, witness: Hashable, tenant: str) -> None:
        self._crashes[-1].uncleared[tenant] += 1
        self.witnesses.setdefault(witness, (tenant, []))[1].append(self._crashes[-1])

    def clear(self, witness: Hashable) -> None:
        if found := self.witnesses.pop(witness, None):
            tenant, crashes = found
            for crash in crashes:
                crash.uncleared[tenant] -= 1

    def leave_unproven(self, witness: Hashable) -> None:
        """Or a client that gave up after each crash could go on causing them."""
        if found := self.witnesses.pop(witness, None):
            tenant, crashes = found
            for crash in crashes:
                crash.unproven.add(tenant)
            open = [c for c in self._recent() if tenant in c.unproven and not c.is_explained]
            if len(open) >= self.max_unproven:
                self._bar(tenant, open)

    def convict(self, witness: Hashable) -> None:
        """It has met too many crashes. That proves nothing if another tenant met the last too."""
        tenant, crashes = self.witnesses[witness]
        if len(crashes[-1].uncleared) > 1 or crashes[-1].is_explained:
            self.leave_unproven(witness)
            return
        del self.witnesses[witness]
        for crash in crashes:
            crash.is_explained = True
        record, now = self._records[tenant], self._clock()
        is_repeat = now - record.convicted_at < WINDOW_SECONDS
        record.num_culprits, record.convicted_at = 1 + is_repeat * record.num_culprits, now
        if record.num_culprits >= MAX_CULPRITS or now - record.barred_until < SECONDS_TO_FORGIVE:
            self._bar(tenant, crashes)

    def check(self, tenant: str) -> None:
        """Called ahead of any work for the tenant."""
        if self._is_barred(tenant):
            raise self._refusal(tenant)

    def pop_newly_barred(self) -> dict[str, ApiError]:
        """Each with the error for its open requests."""
        tenants, self._newly_barred = self._newly_barred, set()
        return {tenant: self._refusal(tenant) for tenant in filter(self._is_barred, tenants)}

    def _is_barred(self, tenant: str) -> bool:
        return self._records[tenant].barred_until > self._clock()

    def _recent(self) -> list[Crash]:
        since = self._clock() - WINDOW_SECONDS
        return [crash for crash in self._crashes if crash.at > since]

    def _bar(self, tenant: str, crashes: list[Crash]) -> None:
        record, now = self._records[tenant], self._clock()
        others = self._records.keys() - {tenant, ""}
        if not (tenant and others):  # it would protect nobody
            return
        for crash in crashes:
            crash.is_explained = True
        if self._is_barred(tenant):
            return
        if now - record.barred_until >= SECONDS_TO_FORGIVE:
            record.num_bars = 0
        seconds = BAR_SECONDS * 2 ** min(record.num_bars, MAX_DOUBLINGS)
        record.barred_until, record.num_bars = now + seconds, record.num_bars + 1
        self._newly_barred.add(tenant)
        log.warning(
            "WARNING: the requests of %s keep crashing workers, and are refused for %.0f minutes",
            self.name_of(tenant),
            seconds / 60,
        )

    def _refusal(self, tenant: str) -> ApiError:
        seconds = math.ceil(self._records[tenant].barred_until - self._clock())
        message = (
            "This tenant's requests have crashed the server's workers again and again, so all of "
            f"them are refused for another {seconds} s. The server's log has the details."
        )
        error = ApiError(429, message, code="tenant_barred")
        error.headers["Retry-After"] = str(seconds)
        return error
