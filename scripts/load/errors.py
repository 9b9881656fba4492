"""The ways in which things go wrong under load."""


class LoadError(Exception):
    """The run cannot go on. The message says why, so no traceback is shown."""


class KeyNeededError(LoadError):
    """The server answered 401."""


class RequestError(Exception):
    """One request has failed. Failures are counted by `cause`; `detail` is the server's word."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(cause, detail)
        self.cause = cause
        self.detail = detail
