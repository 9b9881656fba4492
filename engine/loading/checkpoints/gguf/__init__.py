"""Reads llama.cpp's file format: `file` parses it, and `config` and `checkpoint` present it as
the model's config.json and safetensors. Each family's own file says how it is stored in GGUF.
"""
