"""The sections of `scripts/gpu_check`, which check and time the cuda back end on a real card.

Start at `STAGES` in that script, which names the function of each section.
"""
