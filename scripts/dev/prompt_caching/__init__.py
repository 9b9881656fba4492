"""Measures prompt caching on real servers: `python -m stoker.scripts.dev.prompt_caching`."""
