"""`stoker chat`: a conversation in the terminal. Start at `session.py`."""
