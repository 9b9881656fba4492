"""Everything between token ids going in and token ids coming out.

Start at `step.py`, the contract between the scheduler and a back end, then read `engine.py`.
"""
