"""Stoker's own API, which pins prompts and moves their KV. It is all in `routes.py`."""
