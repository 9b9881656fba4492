"""Starts, supervises, restarts and stops a server's processes."""
