"""The messages that the processes exchange, and the few helpers that all of them need.

Start at `channels.py` for the transport, and `sequences.py` for the messages of a request.
"""
