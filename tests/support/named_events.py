"""Reads the streams whose events have names: Anthropic's and the Responses API's."""

from tests.support.server import strict_json


def named_events(server, path, body):
    with server.connect(path, body | {"stream": True}) as connection:
        response = connection.getresponse()
        assert response.status == 200, response.read()
        *frames, rest = response.read().split(b"\n\n")
    assert not rest
    events = []
    for frame in frames:
        name, data = frame.split(b"\n")
        events.append(strict_json(data.removeprefix(b"data: ")))
        assert name.decode() == f"event: {events[-1]['type']}"
    return events
