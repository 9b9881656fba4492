"""Keeps the KV of prefixes for reuse: in the pool's pages, in the tiers behind it, and as pins.

Start at `prefix_cache.py`, which is the interface. `tier.py` is what a new tier implements.
`resumable.py` has what a model with a state or with windows adds.
"""
