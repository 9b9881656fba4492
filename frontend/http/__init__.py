"""The HTTP that every API shares: connections, bodies, server-sent events, origins and keys.

A request comes in through `listener.py` and `connections.py`; handlers start at `wire.py`.
"""
