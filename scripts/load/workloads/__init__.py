"""Makes the requests that a load sends. Start at `scenarios.py`, or `trace.py` for files."""
