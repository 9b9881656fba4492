"""Turns a model's name into its files on this machine.

Start at `find.py`. `files.py` decides which files are the model, `download.py` fetches them from
the Hugging Face hub, and `snapshot.py` keeps them unchanged while a server runs.
"""
