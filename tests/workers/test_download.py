"""Finding a model, against a hub of the test's own."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from stoker.ipc.errors import StartupError
from stoker.ipc.lifecycle import Loading
from stoker.workers.download import find_model

SHARDS = {"a.safetensors": b"a" * 1000, "b.safetensors": b"b" * 1000}
INDEX = json.dumps({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}).encode()
SMALL = {"config.json": b"{}", "tokenizer.json": b"{ }", "tokenizer_config.json": b"{  }"}
NEEDED = SMALL | SHARDS | {"model.safetensors.index.json": INDEX}


@pytest.fixture(params=["the hub", "a mirror that gives no error codes"])
def hub(request, tmp_path, monkeypatch):
    state = SimpleNamespace(files=NEEDED | {"pytorch_model.bin": b"pickle"}, requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            state.requests.append(self.path)
            data = state.files.get(self.path.rpartition("/")[2], b"")
            error = "EntryNotFound" if self.path.startswith("/org/model/") else "RepoNotFound"
            is_found = data and error == "EntryNotFound"
            self.send_response(200 if is_found else 404)
            if not is_found and request.param == "the hub":
                self.send_header("X-Error-Code", error)
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("ETag", hashlib.sha1(data).hexdigest())
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield state
        server.shutdown()


def find(name="org/model", with_weights=True, report=lambda loading: None):
    folder = find_model(name, with_weights, report)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_only_the_needed_files_are_fetched_with_progress(hub):
    reports = []
    assert find(report=reports.append) == NEEDED
    assert Loading("downloading b.safetensors", 1000, 1000) in reports


def test_a_cached_model_needs_no_network(hub):
    find()
    hub.requests.clear()
    assert find() == NEEDED
    assert hub.requests == []


def test_dummy_weights_fetch_no_weights_and_the_rest_comes_when_needed(hub):
    assert find(with_weights=False) == SMALL
    assert find() == NEEDED


def test_a_model_without_safetensors_is_refused(hub):
    hub.files = SMALL | {"pytorch_model.bin": b"pickle"}
    with pytest.raises(StartupError, match=r"has no model\.safetensors"):
        find()


@pytest.mark.parametrize("name", ["org/typo", "not a name", "a/b/c"])
def test_a_wrong_name_is_one_line(hub, name):
    with pytest.raises(StartupError, match=f"^{name} is neither a folder nor a model[^\n]*$"):
        find(name)


def test_a_folder_needs_a_config(tmp_path):
    with pytest.raises(StartupError, match=r"has no config\.json"):
        find(str(tmp_path))
    (tmp_path / "config.json").write_text("{}")
    assert find(str(tmp_path)) == {"config.json": b"{}"}
    with pytest.raises(StartupError, match="is a file"):
        find(str(tmp_path / "config.json"))
