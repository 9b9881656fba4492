"""Tokenizers: text to token ids (`encoder.py`), and ids to bytes (`vocabulary.py`).

Start at `encoder.py`. Nothing here reads a file; `tokenizer_files/` builds these from a model's.
"""
