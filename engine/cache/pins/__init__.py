"""Keeps named prefixes computed, and answers the frontend's calls about the cache.

Start at `calls.py`. `registry.py` lists the pins, and `placer.py` puts their KV in pool and disk.
`room.py` decides between tenants.
"""
