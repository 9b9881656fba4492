"""Measures the scheduler's own time per request as the cache grows, with no model.

    python -m stoker.scripts.dev.cache_scaling [--prompts 1000 10000] [--requests 2000]

The pool is full of 500-token prompts, each of a user of its own. Every other request continues one
of them, and the rest are fresh and evict.
"""

import argparse
import gc
import random
import time
from statistics import median

from msgspec.structs import replace

from ...engine.engine import Engine
from ...ipc.sampling import Sampling
from ...ipc.sequences import Generate
from .feed.instant import LIKE_A_GPU, InstantRunner

PROMPT_TOKENS = 500
VOCAB_SIZE = 50_000
NUM_ROUNDS = 10


class FullCache:
    """An engine whose pool is full."""

    def __init__(self, num_prompts: int) -> None:
        num_pages = num_prompts * -(-PROMPT_TOKENS // LIKE_A_GPU.page_size)
        info = replace(LIKE_A_GPU, vocab_size=VOCAB_SIZE, num_pages=num_pages)
        self._engine = Engine(InstantRunner(info, seconds=1e-3))
        self._num_prompts = num_prompts
        self._num_users = 0
        self._random = random.Random(0)
        for _ in range(num_prompts):
            self._serve(self._fresh())

    def _fresh(self) -> Generate:
        self._num_users += 1
        return self._request(self._num_users)

    def seconds_per_request(self, count: int) -> float:
        requests = []
        for _ in range(count // 2):
            recent = self._num_users - self._random.randrange(self._num_prompts // 2)
            requests += [self._request(recent), self._fresh()]
        start = time.thread_time()
        for request in requests:
            self._serve(request)
        return (time.thread_time() - start) / len(requests)

    def _request(self, user: int) -> Generate:
        prompt = random.Random(user).choices(range(VOCAB_SIZE), k=PROMPT_TOKENS)
        prompt[-1] = self._random.randrange(VOCAB_SIZE)
        return Generate(id=user, prompt=prompt, max_tokens=1, sampling=Sampling(), user=str(user))

    def _serve(self, request: Generate) -> None:
        self._engine.accept(request)
        while not self._engine.idle:
            self._engine.advance()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompts", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--requests", type=int, default=2000)
    options = parser.parse_args()
    if min(options.prompts) < 2 or options.requests < 2 * NUM_ROUNDS:
        parser.error(f"needs at least 2 prompts and {2 * NUM_ROUNDS} requests")
    caches = [FullCache(num_prompts) for num_prompts in options.prompts]
    gc.collect()
    # In turns, so that a slow moment of the machine's falls on all sizes alike.
    rounds = [
        [cache.seconds_per_request(options.requests // NUM_ROUNDS) for cache in caches]
        for _ in range(NUM_ROUNDS)
    ]
    for num_prompts, seconds in zip(options.prompts, zip(*rounds, strict=True), strict=True):
        print(f"{num_prompts:>7} cached prompts: {median(seconds) * 1e6:.0f} us a request")


if __name__ == "__main__":
    main()
