"""The soak test: `python -m stoker.scripts.dev.soak`."""
