"""Keeps KV in files: the disk tier, and the format that export and import share with it."""
