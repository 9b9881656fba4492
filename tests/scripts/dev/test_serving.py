"""The command line of a script that measures a server."""

import pytest

from stoker.cli.command import build_parser
from stoker.cli.settings import read_serve_flags
from stoker.scripts.dev.serving import flags_to_pass_on, new_parser


@pytest.mark.parametrize(
    ("flags", "model"),
    [([], "default"), (["-m", "mine"], "mine"), (["-hf", "org/mine:Q8_0"], "org/mine:Q8_0")],
)
def test_other_flags_keep_the_default_model_unless_they_name_one(flags, model, monkeypatch):
    monkeypatch.setattr("sys.argv", ["script", "--threads", "3", *flags])
    passed = flags_to_pass_on(new_parser(None), "default")
    settings = read_serve_flags(build_parser().parse_args(["serve", *passed]))
    assert (settings.model, settings.engine.threads) == (model, 3)
