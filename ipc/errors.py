"""The error that reaches an operator as one line."""


class StartupError(Exception):
    """The server cannot start. The message says why and what to do, so no traceback is shown."""
