"""Holds a reply to a schema, a pattern or a tool call, with llguidance.

A tokenizer process writes the grammar (start at `build.py`). A scheduler process compiles it
(`compiler.py`) and gets each step's masks from it (`matcher.py`).
"""
