"""The scheduler's record of one `Generate`."""

from dataclasses import dataclass

from ...ipc.sampling import Logprobs, Sampling
from ...ipc.sequences import Generate, SequenceId
from ..cache.table import PageTable
from ..step import Slot


class Sequence:
    """One stream of tokens, from its arrival to its `Finished`."""

    __slots__ = (
        "finished",
        "id",
        "max_length",
        "num_prefilled",
        "num_prompt_tokens",
        "prompt_logprobs",
        "sampling",
        "tokens",
    )

    def __init__(self, request: Generate) -> None:
        self.id: SequenceId = request.id
        self.sampling: Sampling = request.sampling
        self.tokens = list(request.prompt)  # then the output, as far as steps have ended
        self.num_prompt_tokens = len(request.prompt)
        self.max_length = len(request.prompt) + request.max_tokens
        self.num_prefilled = 0  # tokens that its own chunks computed
        self.prompt_logprobs: list[Logprobs] = []
        self.finished = False

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > self.num_prompt_tokens

    @property
    def scores_prompt(self) -> bool:
        return self.sampling.prompt_logprobs is not None and not self.has_output

    @property
    def num_reusable(self) -> int:
        """Leading tokens whose logits are not needed, so that their KV may come from the cache."""
        return len(self.prompt_logprobs) if self.scores_prompt else len(self.tokens) - 1


@dataclass(slots=True, eq=False)
class Running:
    """A sequence while it holds a slot and pages. Preemption throws this away."""

    sequence: Sequence
    slot: Slot
    table: PageTable
    started: bool = False  # the runner has had its `Admission`
    decoding: bool = False  # its last chunk is planned

    @property
    def num_pending(self) -> int:
        return len(self.sequence.tokens) - self.table.num_computed
