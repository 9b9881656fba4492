"""Translates each API to the client's requests and from its events."""
