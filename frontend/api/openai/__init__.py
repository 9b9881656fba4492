"""OpenAI's chat and text completions. Start at `routes.py`."""
