"""Turns the tokens of all running sequences into the text that their clients see.

Start at `detokenizer.py`, which keeps one stream for each sequence.
"""
