"""The tiers behind the pool, a folder each. Each implements `KvTier` of `cache/tier.py`."""
