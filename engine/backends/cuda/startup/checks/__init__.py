"""Compares kernels with the reference on small inputs, since a wrong build fails silently.

Start at `model`, which picks the checks that a model needs. Errors are the worst row's, relative.
"""
