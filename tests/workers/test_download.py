"""Finding a model, against a hub of the test's own."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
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
GGUFS = {
    name: name.encode()
    for name in [
        *["m-BF16.gguf", "m.f16.gguf", "mmproj.gguf", "m-Q4_K.gguf", "m-Q4_K_M.gguf"],
        *["m-UD-Q4_K_M.gguf", "Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"],
    ]
}


@pytest.fixture(params=["the hub", "a mirror that gives no error codes"])
def hub(request, tmp_path, monkeypatch):
    state = SimpleNamespace(files=NEEDED | {"pytorch_model.bin": b"pickle"}, requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            state.requests.append(self.path)
            data = state.files.get(self.path.split("/", 5)[-1], b"")
            if self.path.startswith("/api/models/org/model/tree/"):
                entry = {"type": "file", "size": 1, "oid": "0"}
                data = json.dumps([entry | {"path": name} for name in state.files]).encode()
            error = "EntryNotFound" if "/org/model/" in self.path else "RepoNotFound"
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


@pytest.mark.parametrize("name", ["org/typo", "not a name", "a/b/c", "org/typo:Q8_0"])
def test_a_wrong_name_is_one_line(hub, name):
    with pytest.raises(StartupError, match=f"^{name[:8]}.* is neither a folder nor a model[^\n]*$"):
        find(name)


def test_a_folder_needs_a_config(tmp_path):
    with pytest.raises(StartupError, match=r"has no config\.json"):
        find(str(tmp_path))
    (tmp_path / "config.json").write_text("{}")
    assert find(str(tmp_path)) == {"config.json": b"{}"}


def test_a_path_that_cannot_be_looked_at_is_one_line(tmp_path):
    with pytest.raises(StartupError, match=r"name too long|does not exist"):
        find(str(tmp_path / ("a" * 256)))


def test_tokenizer_model_is_fetched_only_in_place_of_tokenizer_json(hub):
    hub.files["tokenizer.model"] = b"pieces"
    assert find() == NEEDED
    shutil.rmtree(Path(constants.HF_HUB_CACHE) / "models--org--model")
    del hub.files["tokenizer.json"]
    assert find()["tokenizer.model"] == b"pieces"


def find_gguf(name):
    path = find_model(name, True, lambda loading: None)
    assert path.read_bytes().decode().endswith(path.name)
    return path


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":q4_k", "m-Q4_K.gguf"),
        (":F16", "m.f16.gguf"),
        (":m-UD-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"),
        (":Q8_0", "m-00001-of-00002.gguf"),
    ],
)
def test_a_tag_picks_one_model_with_all_its_parts_and_then_needs_no_network(hub, tag, expected):
    hub.files = GGUFS
    path = find_gguf(f"org/model{tag}")
    assert path.name == expected
    assert len(list(path.parent.iterdir())) == (2 if "-of-" in expected else 1)
    hub.requests.clear()
    assert find_gguf(f"org/model{tag or ':Q4_K_M'}") == path
    assert hub.requests == []


def test_a_stub_config_does_not_hide_gguf_files_and_they_are_found_offline(hub, monkeypatch):
    hub.files = {"config.json": b"{}", "only.gguf": b"only.gguf"}
    path = find_gguf("org/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_gguf("org/model") == path


def test_a_wrong_tag_is_answered_with_the_choices(hub):
    hub.files = GGUFS
    with pytest.raises(StartupError, match=r"no GGUF file for Q2_K.* m-Q4_K_M\.gguf"):
        find_gguf("org/model:Q2_K")
    hub.files = {name: data for name, data in GGUFS.items() if "00002-of" not in name}
    with pytest.raises(StartupError, match=r"has no Q8_0/m-00002-of-00002\.gguf"):
        find_gguf("org/model:Q8_0")


def test_a_gguf_file_is_found_by_its_path_or_alone_in_its_folder(tmp_path):
    with pytest.raises(StartupError, match=r"the file models/a\.gguf does not exist"):
        find_gguf("models/a.gguf")
    (path := tmp_path / "a.gguf").write_text("a.gguf")
    assert find_gguf(str(path)) == find_gguf(str(tmp_path)) == path
    (tmp_path / "b.gguf").touch()
    with pytest.raises(StartupError, match=r"name one of a\.gguf, b\.gguf"):
        find_gguf(str(tmp_path))
