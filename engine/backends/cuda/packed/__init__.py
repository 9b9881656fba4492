"""Quantised weights, which stay packed on the device.

Start at `forms`, which draws their layout. `kernels.decoder` reads it.
"""
