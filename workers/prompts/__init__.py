"""Answers the frontend's requests to a tokenizer process.

Start at `prompt_encoder.py`, which makes a request's token ids and plans how its reply is read.
"""
