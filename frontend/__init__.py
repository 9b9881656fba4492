"""The HTTP process. `app.py` assembles it: `api/` translates each API for `client/`, which talks to
the workers; `http/` is what all routes share; `stats/` observes. Start at `app.py`.
"""
