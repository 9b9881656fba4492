"""Has sequences that share a cold prefix wait for one of them to take a snapshot after it."""

from collections.abc import Mapping

from ...ipc.sequences import SequenceId
from ..cache.resumable import ResumableLease
from .sequence import Running


def assign_producers(prefilling: list[Running], running: Mapping[SequenceId, Running]) -> None:
    """`prefilling` is in the order of admission. Each waits only for an earlier one, so no wait is
    circular, and when a producer is gone the first of those who waited for it takes its place.
    """
    for index, each in enumerate(prefilling):
        if (producer := each.producer) and not (
            running.get(producer.sequence.id) is producer
            and each.awaited is not None
            and each.awaited in _lease(producer).stops
        ):
            each.producer = None
        if each.producer is None and each.awaited is not None and not each.to_load:
            each.producer, each.awaited = _choose(_lease(each), prefilling[:index])


def _choose(lease: ResumableLease, earlier: list[Running]) -> tuple[Running | None, int | None]:
    """Of those that can still stop in time, the first that has the most in common with it."""
    position = lease.num_resumable()
    if lease.branch <= position:
        return None, None
    candidates = []
    for other in earlier:
        if (common := _lease(other).num_common(lease)) > max(position, other.lease.position):
            candidates.append((common, other))
            if common >= lease.branch:
                break
    for _, other in sorted(candidates, key=lambda candidate: -candidate[0]):
        if stop := _lease(other).promise(lease):
            return other, stop
    return None, None


def _lease(running: Running) -> ResumableLease:
    assert isinstance(running.lease, ResumableLease)
    return running.lease
