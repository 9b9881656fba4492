"""OpenAI's Responses API, without stored state. Start at `routes.py`."""
