"""The forms in which a weight matrix is stored, and the blocks in which back ends get them all.

Start at `blocks`. `scheme` says what a quantised layout of safetensors must provide.
"""
