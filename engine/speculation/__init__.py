"""Proposes tokens that a sequence may draw next, so that one step can check several.

Start at `proposer.py`. Which of them are worth a row is decided in `scheduler/drafts.py`.
"""
