"""The forms in which a weight matrix is stored, one file for each quantised format.

Start at `matrix`, which lists them and says what a format must provide.
"""
