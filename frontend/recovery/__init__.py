"""The policy after a crash: in which order sequences are replayed, and which request is to blame.
Start at `culprits.py`. `client/schedulers.py` carries it out.
"""
