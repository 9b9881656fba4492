"""Measurements and checks for developers, which run from a checkout and are not in the wheel.

Each is run as `python -m stoker.scripts.dev.NAME`, but for `gpu/`, which `scripts/gpu_check` runs.
"""
