"""Tracks who owns each page of the KV pool."""
