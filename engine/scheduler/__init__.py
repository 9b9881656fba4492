"""Decides what each step computes, in plain Python."""
