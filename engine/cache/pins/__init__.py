"""Keeps named prefixes computed, and answers the calls about them."""
