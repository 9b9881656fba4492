import runpy

import pytest


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_help_runs_nothing(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["feed", "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("stoker.scripts.dev.feed", run_name="__main__")
    assert capsys.readouterr().out.startswith("usage:")
