"""Turns timed requests into figures, tables and an HTML page.

Start at `results.py`, which defines the figures, and `summary.py`, which computes them.
"""
