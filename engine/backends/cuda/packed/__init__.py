"""Quantised weights, which stay packed on the device.

`cuda.forms` draws their layout, `transcode` writes it, and `kernels.decoder` reads it.
"""
