import gc
import json
import signal

import pytest

from stoker.cli.command import run
from tests.scripts.mock_server import MockServer


@pytest.fixture
def mock():
    with MockServer() as server:
        yield server


@pytest.fixture
def tool(mock, capsys, monkeypatch):
    """Runs a load tool in this process, against the mock: its status, output and errors."""

    def call(name, flags="", *more):
        try:
            status = run([name, "--url", mock.url, *flags.split(), *map(str, more)])
        except SystemExit as error:
            status = error.code
        return status, *capsys.readouterr()

    monkeypatch.setattr(gc, "freeze", lambda: None)  # which would keep this test's garbage
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield call
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def bench(tool, mock, tmp_path):
    """The levels of a run's JSON file. The mock is left with the measured requests only."""

    def call(flags="", *more, status=0):
        mock.bodies.clear()
        path = tmp_path / "results.json"
        outcome = tool("bench", f"--warmup 0 --output-tokens 3 {flags}", *more, "--json", path)
        assert outcome[0] == status, outcome
        del mock.bodies[:2]
        results = json.loads(path.read_text())
        assert results["version"] == 1
        return results["levels"]

    return call
