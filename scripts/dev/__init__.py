"""Measurements and checks for developers, which run from a checkout and are not in the wheel.

Run one as `python -m stoker.scripts.dev.NAME`. `scripts/gpu_check` runs `gpu/`, and `traces/`
holds the requests behind some figures in the docs, for `stoker bench --trace`.
"""
