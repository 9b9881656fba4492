"""Keeps KV in files: the disk tier, and the format that export and import share with it.

Start at `tier.py`. docs/kv-format.md describes the files.
"""
