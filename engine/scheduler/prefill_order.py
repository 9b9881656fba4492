"""Decides which of a tenant's prompts is computed next."""

from operator import attrgetter

from .sequence import Running

# The oldest prompt goes first after this many steps in a row that gave it less than its share.
MAX_STEPS_OVERTAKEN = 3
OLDEST_SHARE = 0.25


class PrefillOrder:
    """The order of chunks: by priority, then whoever would finish first if users had equal shares.

    For one user, that is whoever has least left. The oldest has regular turns whatever it is.
    """

    def __init__(self) -> None:
        self._num_steps_overtaken = 0
        self._served: dict[str, int] = {}  # tokens, by user, while that user has a prompt here

    def arrange(self, oldest_first: list[Running]) -> list[Running]:
        users = {running.sequence.user for running in oldest_first}
        least = min((self._served[user] for user in users & self._served.keys()), default=0)
        self._served = {user: self._served.get(user, least) for user in users}

        if len(oldest_first) == 1:
            return oldest_first
        num_ahead = 1 if self._num_steps_overtaken >= MAX_STEPS_OVERTAKEN else 0
        rest = sorted(oldest_first[num_ahead:], key=attrgetter("sequence.priority", "num_pending"))
        served, ends = dict(self._served), {}
        for running in rest:
            served[running.sequence.user] += running.num_pending
            ends[running] = running.sequence.priority, served[running.sequence.user]
        return oldest_first[:num_ahead] + sorted(rest, key=ends.__getitem__)

    def charge(self, user: str, num_tokens: int) -> None:
        self._served[user] += num_tokens

    def record(self, oldest_progress: int, num_chunk_tokens: int) -> None:
        overtaken = oldest_progress < OLDEST_SHARE * num_chunk_tokens
        self._num_steps_overtaken = self._num_steps_overtaken + 1 if overtaken else 0
