"""Reads a model's config and tensors from safetensors or GGUF.

`checkpoint.Checkpoint` is what every reader provides, and `opening` chooses the reader.
"""
