"""The errors of the client commands."""


class CommandError(Exception):
    """The run cannot go on. The message says why, so no traceback is shown."""


class KeyNeededError(CommandError):
    """The server answered 401."""


class RequestError(Exception):
    """One request has failed. Failures are counted by `cause`; `detail` is the server's word."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(cause, detail)
        self.cause = cause
        self.detail = detail
