"""What differs between a run on a card and a rehearsal, whose tensors are on the CPU."""

import os
from typing import Any, TypeVar

T = TypeVar("T")

IS_REHEARSAL = "STOKER_REHEARSAL" in os.environ


def scaled(on_a_card: T, rehearsed: T) -> T:
    return rehearsed if IS_REHEARSAL else on_a_card


DEVICE = scaled("cuda:0", "cpu")
# Settings under those that a section gives. On a card they are the server's own defaults, but for
# the host tier, of which every section would pin its share.
SETTINGS: dict[str, Any] = scaled(
    {"cache_ram": 512},
    {"cache_ram": 64, "max_running_requests": 3, "max_prefill_length": 32, "num_tokens": 2048},
)
