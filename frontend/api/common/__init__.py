"""What several APIs share: their base class, the fields that all take, and replies made of blocks.
Start at `base.py`.
"""
