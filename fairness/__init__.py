"""How tenants divide a resource: `shares.py` for room that is held, `turns.py` for time spent.

Both take any hashable party, so a tenant's users divide its part with a second one of the same.
`memo.py` builds a cache on them, and `executor.py` a pool of threads.
"""
