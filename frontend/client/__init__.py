"""The engine as seen without HTTP: requests go in, and events come out, across restarts of workers.
Start at `client.py`; `schedulers.py` follows each sequence, and `outages.py` serves the launcher.
"""
