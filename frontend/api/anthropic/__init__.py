"""Anthropic's Messages API. Start at `routes.py`."""
