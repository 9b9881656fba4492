"""The API of llama.cpp's server, with its slots. Start at `routes.py`."""
