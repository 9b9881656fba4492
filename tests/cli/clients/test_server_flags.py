import argparse

import pytest

from stoker.cli.clients.chat import add_chat_flags
from stoker.cli.clients.parallel import add_parallel_flags
from stoker.cli.clients.server_flags import parse_flags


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
