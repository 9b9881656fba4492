"""Keeps KV that has left the pool, and brings it back as part of a step.

Start at `tier.py`, the protocol that each tier implements. `saver.py` and `loader.py` move the KV.
"""
