"""Renders a conversation and its tools as the text of a prompt, with the model's chat template.

Start at `renderer.py`.
"""
