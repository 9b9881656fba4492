"""Which guesses are worth a row in a step."""

from operator import itemgetter

from .admission import Roster
from .cost import CostModel, Terms
from .sequence import Running

MIN_CHANCE = 0.2  # pays for what the cost model is too coarse to see
FULL_AT_CHANCE = 0.7  # a batch in which a row needs this chance to pay is not searched at all
PATIENCE = 6  # steps without overlap after a good draft: an edit is short, and the copy resumes


class Drafter:
    """A draft follows its sequence's latest token, so its step cannot be planned ahead."""

    def __init__(self, roster: Roster, costs: CostModel) -> None:
        self._roster = roster
        self._costs = costs
        self._patience = 0

    def expects_drafts(self) -> bool:
        """Judged by the tokens so far, while one more is under way."""
        return bool(self._patience or self._choose(list(self._roster.running.values())))

    def draft(self, decoding: list[Running]) -> dict[int, list[int]]:
        """`StepPlan.drafts`, each with the pages for it. No token may be under way."""
        self._patience = max(self._patience - 1, 0)
        drafts = {}
        for index, draft in sorted(self._choose(decoding).items()):
            running = decoding[index]
            while running.table.num_spare <= len(draft) and self._roster.lend_page(running):
                pass
            if draft := draft[: running.table.num_spare - 1]:
                drafts[index] = draft
        return drafts

    def note(self, num_accepted: int, num_drafts: int) -> None:
        if num_accepted > 2 * num_drafts:
            self._patience = PATIENCE

    def _choose(self, decoding: list[Running]) -> dict[int, list[int]]:
        """Takes the likeliest guesses for as long as each raises the expected tokens a second."""
        if not decoding or not all(each.decoding for each in self._roster.running.values()):
            return {}  # a prefill has a use for every row
        positions = [running.table.num_computed for running in decoding]
        work = Terms(1, len(decoding), sum(positions), 0, 0)
        num_expected, seconds = float(len(decoding)), self._costs.seconds(work)
        cheapest = self._costs.seconds(work.with_draft(min(positions), 1))
        break_even = num_expected * (cheapest / seconds - 1)
        if break_even > FULL_AT_CHANCE:
            return {}

        candidates = [
            (guess.chance, index, guess.token)
            for index, running in enumerate(decoding)
            for guess in running.sequence.guess(max(break_even, MIN_CHANCE))
        ]
        drafts: dict[int, list[int]] = {}
        for chance, index, token in sorted(candidates, key=itemgetter(0), reverse=True):
            work = work.with_draft(positions[index], 1)
            longer = self._costs.seconds(work)
            if (num_expected + chance) / longer <= num_expected / seconds:
                break
            num_expected, seconds = num_expected + chance, longer
            drafts.setdefault(index, []).append(token)
        return drafts
