"""Keeps Python's full garbage collections out of a burst of requests."""

import gc

_USUAL = gc.get_threshold()
REQUESTS_A_PASS = 4


def space_full_collections(num_requests: int) -> None:
    """A full collection walks every open request, and pauses all streams: 0.1 s for a thousand.

    So the more there are, the more passes over the young objects come between two of them.
    """
    gc.set_threshold(*_USUAL[:2], _USUAL[2] + num_requests // REQUESTS_A_PASS)
