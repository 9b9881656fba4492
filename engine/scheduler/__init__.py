"""Decides what each step computes and what its results mean, in plain Python.

Start at `scheduler.py`. `admission.py` decides who runs, and `outputs.py` applies the results.
"""
