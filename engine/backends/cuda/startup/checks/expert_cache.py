"""The device's expert cache against the plain policy."""

import random

import torch

from ......ipc.memory import ExpertCounts
from ....common.expert_lru import ExpertLru, count_fetches
from ...expert_cache import ExpertCache

EXPERT_BYTES = 16640, 512  # by layer: more than a block of the copy, and less than a slot


def expert_cache_error(
    device: torch.device, num_experts: int, cache_size: int, num_steps: int = 6
) -> float:
    """The share of its answers with a wrong place, wrong bytes or wrong counts."""
    rng, generator = random.Random(cache_size), torch.Generator().manual_seed(0)
    cache, lru, totals = ExpertCache(device), ExpertLru(cache_size), ExpertCounts()
    banks = [
        torch.randint(256, (num_experts, width), generator=generator, dtype=torch.uint8).to(device)
        for width in EXPERT_BYTES
    ]
    layers = [cache.keep(rows) for rows in banks]
    cache.reserve(cache_size)
    wrong = 0
    for step in range(num_steps):
        cache.admits = step % 4 != 2
        for number, (rows, locate) in enumerate(zip(banks, layers, strict=True)):
            wanted = sorted(rng.sample(range(num_experts), rng.randint(1, -(-num_experts // 2))))
            counts = torch.zeros(num_experts, dtype=torch.int32)
            counts[wanted] = 1 + step
            offsets = locate(counts.to(device))[wanted] - cache.places.data_ptr()
            fetches = lru.locate(number * num_experts, wanted, cache.admits)
            totals += count_fetches(fetches, cache.admits, rows.shape[1])
            places = [fetch.place for fetch in fetches]
            wrong += (
                offsets.tolist() != [place * cache.expert_bytes for place in places]
                or not torch.equal(cache.places[places, : rows.shape[1]], rows[wanted])
                or ExpertCounts(*cache.totals.tolist()) != totals
            )
    return wrong / (num_steps * len(banks))
