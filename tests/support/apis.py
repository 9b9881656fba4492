"""What tests need of all APIs: their routes, their smallest requests, and their errors' types."""

import inspect
from unittest.mock import MagicMock

from stoker.frontend.app import create_app

HELLO = [{"role": "user", "content": "hi"}]
CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
RESPONSES, NATIVE = "/v1/responses", "/completion"
REQUESTS = {
    CHAT: {"messages": HELLO, "max_tokens": 2},
    COMPLETIONS: {"prompt": "The", "max_tokens": 2},
    MESSAGES: {"messages": HELLO, "max_tokens": 2},
    RESPONSES: {"input": HELLO, "max_output_tokens": 2},
    NATIVE: {"prompt": "The", "n_predict": 2},
}


def error_type(path, status, reply):
    """Checks that the error has the shape of the route's API."""
    error = reply["error"]
    if path == MESSAGES:
        assert (reply["type"], set(error)) == ("error", {"type", "message"})
    elif path == NATIVE:
        assert (error["code"], set(error)) == (status, {"code", "message", "type"})
    else:
        assert set(error) == {"message", "type", "param", "code"}
    return error["type"]


def mock_app():
    """The application with all of its routes, and nothing behind them."""
    return create_app(*(MagicMock() for _ in inspect.signature(create_app).parameters))
