"""Internal: the API of llama.cpp's server."""
