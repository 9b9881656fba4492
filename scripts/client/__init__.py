"""What the client commands share: timed requests, a server of their own, and the terminal.

Start at `client.py`, which talks to any OpenAI-compatible server.
"""
