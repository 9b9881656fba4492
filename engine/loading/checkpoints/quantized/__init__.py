"""Reads quantised safetensors.

`methods` turns a model's config into a `Quantization`, by which `checkpoint` finds each matrix.
"""
