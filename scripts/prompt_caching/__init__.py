"""Measures prompt caching on real servers: `python -m stoker.scripts.prompt_caching`."""
