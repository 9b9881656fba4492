"""The processes behind the frontend: `tokenizer.py`, `scheduler.py` and `detokenizer.py`.

Start at one of those. `child.py` is what they share, and the folders hold their work on text.
"""
