"""What the scheduler needs of a source of draft tokens."""

from collections.abc import Callable
from typing import NamedTuple, Protocol


class DraftToken(NamedTuple):
    token: int
    chance: float  # that it and all the draft tokens before it are accepted


class Proposer(Protocol):
    """Serves one sequence. A wrong draft costs time, but never changes the output."""

    def propose(self, least_chance: float) -> list[DraftToken]:
        """The sequence's next tokens, in order, for as long as their chance is at least this."""
        ...


# From the sequence's own list of tokens, which grows.
MakeProposer = Callable[[list[int]], Proposer]
