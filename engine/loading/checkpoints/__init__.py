"""Reads a model's config and tensors from safetensors, which may be quantised, or GGUF.

`checkpoint.Checkpoint` is what every reader provides, and `opening` chooses the reader.
"""
