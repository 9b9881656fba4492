"""The soak test: `python -m stoker.scripts.soak`."""
