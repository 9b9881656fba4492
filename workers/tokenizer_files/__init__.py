"""Reads a model's tokenizer, chat templates and generation defaults, from a folder or a GGUF file.

Start at `files.py`, which chooses a reader for each kind of tokenizer file.
"""
