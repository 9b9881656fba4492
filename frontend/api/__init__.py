"""Translates each API to the client's `Request`, and from its events. Start at `common/base.py`;
`registry.py` lists the APIs. llamacpp/ and pins/ extend OpenAI's bodies, so they import openai/.
"""
