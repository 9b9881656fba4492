"""Turns a model's files into one rank's layers on a back end, within the memory that is free.

Start at `weights.load_weights`. `checkpoints/` reads files; `formats/` has the quantised weights.
"""
