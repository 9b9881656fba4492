"""How much prefill one step takes on."""

from ..step import MAX_SCORED_TOKENS, StepPlan
from .cost import CostModel, measure

STREAMING_STEP_SECONDS = 0.2  # a step that someone's next token waits for
BULK_STEP_SECONDS = 1.0  # any other: only newcomers wait for it
OVERRUN = 1.1  # allowed in order to end a prompt, rather than leave a scrap for another step
MIN_CHUNK_TOKENS = 8


class StepBudget:
    """What is left of a step after its decode rows, in estimated time and in tokens."""

    def __init__(self, costs: CostModel, decodes: StepPlan, max_prefill_length: int) -> None:
        self._costs = costs
        self._spent = base = costs.seconds(measure(decodes))
        # Prefill always gets a real share: half, if the decode rows alone miss the target.
        self._streaming_limit = (
            max(STREAMING_STEP_SECONDS, 1.25 * base) if base < STREAMING_STEP_SECONDS else 2 * base
        )
        self._limit = self._streaming_limit
        if not decodes.decode_slots:
            self._limit = max(self._limit, BULK_STEP_SECONDS)
        self._num_tokens_left = max_prefill_length
        self._num_targets_left = MAX_SCORED_TOKENS
        self._has_chunk = False
        self._ends_a_prompt = False
        self.exhausted = False

    def take(self, start: int, num_pending: int, scored: bool) -> int:
        """Spend on up to `num_pending` tokens from position `start`. Returns how many."""
        count = min(num_pending, self._num_tokens_left)
        if scored and count > self._num_targets_left:
            # A prompt's last token has no target.
            count = count if num_pending == self._num_targets_left + 1 else self._num_targets_left

        allowed = self._limit * (OVERRUN if count == num_pending else 1)
        if self._spent + self._costs.chunk_seconds(start, count) > allowed or (
            self._ends_a_prompt and count < num_pending
        ):
            count = min(count, self._cut(start))
            self.exhausted = True

        self._spent += self._costs.chunk_seconds(start, count)
        self._num_tokens_left -= count
        if scored:
            self._num_targets_left -= min(count, num_pending - 1)
        self._has_chunk |= count > 0
        self._ends_a_prompt |= count == num_pending
        self.exhausted |= not self._num_tokens_left
        return count

    def _cut(self, start: int) -> int:
        # A first token is not held up for the sake of a prompt that needs more steps anyway.
        limit = self._streaming_limit if self._ends_a_prompt else self._limit
        count = self._costs.chunk_length(start, limit - self._spent)
        if count >= MIN_CHUNK_TOKENS:
            return count
        return 0 if self._has_chunk else MIN_CHUNK_TOKENS
