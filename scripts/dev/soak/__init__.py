"""The soak test: mixed traffic, disconnects and worker kills, then checks for faults and leaks.

Run `python -m stoker.scripts.dev.soak`. Start at `run.py`; `checks.py` judges what it finds.
"""
