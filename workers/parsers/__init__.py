"""Reply formats: how each family of models marks its reasoning and its tool calls.

Start at `reply_format.py`. A family is one file, such as `hermes.py`, with its markers, parser and
grammar rules, and is listed in `reply_formats.py`. `reply_parser.py` runs one over a reply.
A model's think block (`reasoning.py`) is chosen apart from its calls.
"""
