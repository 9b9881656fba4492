"""Triton kernels. They compute in float32, whatever they load and store."""
