import argparse
import runpy

import pytest

from stoker.scripts.chat.flags import add_chat_flags
from stoker.scripts.load.parallel_flags import add_parallel_flags
from stoker.scripts.load.server_flags import parse_flags


@pytest.fixture(params=[add_chat_flags, add_parallel_flags])
def parse(request):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    request.param(parser)
    return lambda flags: parse_flags(parser, flags.split()).serve_flags


@pytest.mark.parametrize(
    ("flags", "passed_on"),
    [
        ("-n 5", None),
        ("-m name --url host", None),
        ("-m a/b -n 5 -c 99 -fa on -sm none", "--model=a/b -c 99 -fa on -sm none"),
        ("-hf a/b:Q8_0 -t 1", "--model=a/b:Q8_0 -t 1"),
        ("--hf-repo a/b:Q8_0 -hff x.gguf", "--model=a/b:x.gguf"),
    ],
)
def test_a_model_is_named_as_it_is_to_the_server(parse, flags, passed_on):
    assert parse(flags) == (passed_on and passed_on.split())


@pytest.mark.parametrize("flags", ["-hff x.gguf", "-hf a/b -m c", "-hf a/b --url host", "--model="])
def test_a_model_that_is_named_badly_is_refused(parse, flags):
    with pytest.raises(SystemExit, match="2"):
        parse(flags)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("script", ["feed", "footprint", "pings", "structured"])
def test_help_runs_nothing(script, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [script, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(f"stoker.scripts.dev.{script}", run_name="__main__")
    assert capsys.readouterr().out.startswith("usage:")
