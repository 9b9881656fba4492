"""Decides which of the proposed draft tokens are worth a row in a step."""

import sys
from operator import itemgetter

from ...ipc.sequences import EngineInfo
from ..step import MAX_DRAFT
from .admission import AdmissionController
from .cost import CostModel, CostTerms
from .sequence import Running

MIN_CHANCE = 0.2  # pays for what the cost model is too coarse to see
FULL_AT_CHANCE = 0.7  # a batch in which a row needs this chance to pay is not searched at all
# After a good draft, this many steps are not planned ahead: a reply that copies text soon resumes.
PATIENCE = 6


class Drafter:
    """A draft follows its sequence's latest token, so its step cannot be planned ahead."""

    def __init__(self, info: EngineInfo, admission: AdmissionController, costs: CostModel) -> None:
        self._max_rows = info.max_draft_rows or sys.maxsize
        self._max_sequences = info.max_draft_sequences or sys.maxsize
        self._admission = admission
        self._costs = costs
        self._patience = 0

    def expects_drafts(self) -> bool:
        """Whether the next step is likely to have drafts, judged without the token in flight."""
        return bool(self._patience or self._choose(list(self._admission.running.values())))

    def draft(self, decoding: list[Running]) -> dict[int, list[int]]:
        """`StepPlan.drafts`, each with the pages for it. No token may be in flight."""
        self._patience = max(self._patience - 1, 0)
        drafts = {}
        for index, draft in sorted(self._choose(decoding).items()):
            running = decoding[index]
            if self._admission.cache.needs_snapshots:  # a state that has passed the end is lost
                stop_tokens = running.sequence.sampling.stop_token_ids
                ends = (at + 1 for at, token in enumerate(draft) if token in stop_tokens)
                draft = draft[: next(ends, None)]
            while running.lease.num_spare <= len(draft) and self._admission.lend_page(running):
                pass
            if draft := draft[: running.lease.num_spare - 1]:
                drafts[index] = draft
        return drafts

    def note_result(self, num_accepted: int, num_drafts: int) -> None:
        if num_accepted > 2 * num_drafts:
            self._patience = PATIENCE

    def _choose(self, decoding: list[Running]) -> dict[int, list[int]]:
        """Takes the likeliest tokens for as long as each raises the expected tokens a second.

        Together they must also pay for what any step with drafts costs.
        """
        if not 0 < len(decoding) <= self._max_sequences:
            return {}
        if not all(each.decoding for each in self._admission.running.values()):
            return {}  # a prefill has a use for every row
        positions = [running.lease.num_computed for running in decoding]
        work = CostTerms(1, len(decoding), sum(positions), 0, 0)
        plain_rate = len(decoding) / self._costs.seconds(work)
        work = work.with_draft(0, 0)
        num_expected, seconds = float(len(decoding)), self._costs.seconds(work)
        cheapest = self._costs.seconds(work.with_draft(min(positions), 1))
        break_even = num_expected * (cheapest / seconds - 1)
        if break_even > FULL_AT_CHANCE:
            return {}

        candidates = [
            (chance, index, token)
            for index, running in enumerate(decoding)
            for token, chance in running.sequence.propose(max(break_even, MIN_CHANCE))[:MAX_DRAFT]
        ]
        candidates.sort(key=itemgetter(0), reverse=True)
        drafts: dict[int, list[int]] = {}
        for chance, index, token in candidates[: self._max_rows - len(decoding)]:
            work = work.with_draft(positions[index], 1)
            longer = self._costs.seconds(work)
            if (num_expected + chance) / longer <= num_expected / seconds:
                break
            num_expected, seconds = num_expected + chance, longer
            drafts.setdefault(index, []).append(token)
        return drafts if num_expected / seconds > plain_rate else {}
