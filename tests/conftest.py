from pathlib import Path

import pytest

from stoker.workers.download import find_model
from tests.support.scripted import ScriptedServer


@pytest.fixture(scope="session")
def smol_folder() -> Path:
    return find_model("HuggingFaceTB/SmolLM2-135M-Instruct", True, lambda loading: None)


@pytest.fixture(scope="session")
def _scripted_server(tmp_path_factory):
    flags = ["--served-model-name", 'the "model"', "--num-tokenizer", 2]
    with ScriptedServer(tmp_path_factory.mktemp("scripted"), *flags) as server:
        yield server.wait_ready()


@pytest.fixture
def scripted(_scripted_server):
    """Whatever a test does to this server, a plain request must succeed afterwards."""
    yield _scripted_server
    _scripted_server.say(" cat</s>")
    assert _scripted_server.complete("The")["choices"][0]["text"] == " cat"
    assert "Traceback" not in _scripted_server.log
