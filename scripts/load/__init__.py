"""Puts load on any OpenAI-compatible server. Start at `bench.py` or `parallel.py`.

`workloads/` makes the requests, `traffic.py` sends them, and `report/` sums them up.
"""
