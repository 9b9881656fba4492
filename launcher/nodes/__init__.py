"""Joins the launchers of several machines into one server.

Start at `membership.py`; `link.py` has the messages that they exchange.
"""
