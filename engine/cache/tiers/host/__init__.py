"""The host tier: keeps what the pool evicts in pages of host memory, ahead of any disk.

Start at `tier.py`. The scheduler has only page numbers here, and each rank has the bytes.
"""
