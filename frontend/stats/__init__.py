"""Observes the client, and reports on /v1/stats, /v1/requests and /metrics. No request depends on
what it keeps. Start at `tracker.py`.
"""
