"""Models in llama.cpp's file format."""
