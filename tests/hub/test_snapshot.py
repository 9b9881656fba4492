"""A server serves the files that it started with, or it stops and says so."""

import os
import random
import shutil

import pytest
from safetensors.torch import load_file, save_file

from stoker.hub.snapshot import find_change, snapshot_files
from stoker.ipc.settings import EngineSettings
from stoker.workers.tokenizer_files.files import TextFiles
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import load, score
from tests.support.gguf_files import convert
from tests.support.server import Server
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, VOCAB_SIZE, write_tokenizer
from tests.support.tokenizer_folders import LAYOUTS, write_folder

SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 64}
FLAGS = ["--num-tokens", 1024, "--threads", 1]
MESSAGES = [{"role": "user", "content": "The cat"}]


def write_model(folder, **fields):
    return write_tokenizer(write_checkpoint(folder, **SIZES | fields))


def write_tuned(folder):
    """Its files have the same names and sizes as `write_model`'s."""
    path = write_model(folder) / "model.safetensors"
    weights = {name: weight.flip(0) for name, weight in load_file(path).items()}
    path.unlink()
    save_file(weights, path, metadata={"format": "pt"})
    return folder


def answer(server):
    reply = server.chat(MESSAGES, max_tokens=6, temperature=0, logprobs=True)
    return reply["choices"], reply["usage"]["prompt_tokens"]


def export(server):
    server.post("/v1/prompts", {"name": "pin", "prompt": "The cat sat"})
    with server.connect("/v1/prompts/pin/kv") as connection:
        response = connection.getresponse()
        return response.status, response.read()


@pytest.mark.parametrize("flags", [[], pytest.param(["--tp-size", 2], marks=pytest.mark.slow)])
def test_new_workers_serve_the_first_files_after_they_are_replaced_and_deleted(tmp_path, flags):
    folder = write_model(tmp_path / "model", num_key_value_heads=2)
    (template := tmp_path / "template.jinja").write_text(CHAT_TEMPLATE)
    with Server("-m", folder, "--chat-template", template, *FLAGS, *flags) as server:
        expected = answer(server.wait_ready())
        scheduler = max(name for name in server.workers() if "tokenizer" not in name)
        for path in write_tuned(tmp_path / "tuned").iterdir():
            path.rename(folder / path.name)
        template.write_text("Edited " + CHAT_TEMPLATE)
        (folder / "tokenizer.json").write_text("{}")
        server.replace(scheduler)
        server.replace("tokenizer-0")
        assert answer(server) == expected

        shutil.rmtree(folder)
        server.replace("detokenizer")
        server.replace(scheduler)
        assert answer(server) == expected


@pytest.mark.slow
def test_every_replica_keeps_the_first_weights_and_the_models_own_template(tmp_path):
    folder = write_model(tmp_path / "model")
    with Server("-m", folder, "--dp-size", 2, *FLAGS) as server:
        expected = answer(server.wait_ready())
        folder.rename(tmp_path / "moved")
        (write_tuned(folder) / "chat_template.jinja").write_text("Edited " + CHAT_TEMPLATE)
        for name in server.workers():
            server.replace(name)
        assert answer(server) == expected
        ids = server.post("/tokenize", {"content": "The cat"})["tokens"]
        body = {"prompt": [ids] * 32, "max_tokens": 64, "temperature": 0, "ignore_eos": True}
        assert len({each["text"] for each in server.post("/v1/completions", body)["choices"]}) == 1


@pytest.mark.slow
def test_exported_kv_has_the_fingerprint_of_the_weights_that_were_loaded(tmp_path):
    folder, same = write_model(tmp_path / "model"), write_model(tmp_path / "same")
    with Server("-m", folder, *FLAGS) as server:
        server.wait_ready()
        (write_tuned(tmp_path / "tuned") / "model.safetensors").rename(folder / "model.safetensors")
        status, kv = export(server)
        assert status == 200
    for model, is_accepted in [(folder, False), (same, True)]:
        with Server("-m", model, *FLAGS) as server:
            status, reply = server.wait_ready().request("/v1/prompts/pin/kv", kv, "PUT")
            assert (status == 200) == is_accepted
            assert is_accepted or "from another model" in reply["error"]["message"]


@pytest.mark.parametrize("kind", ["gguf", pytest.param("folder", marks=pytest.mark.slow)])
def test_overwritten_weights_are_never_read_again(tmp_path, kind):
    model = folder = write_model(tmp_path / "model")
    path, new = folder / "model.safetensors", write_tuned(tmp_path / "new") / "model.safetensors"
    if kind == "gguf":
        model = path = convert(folder, tmp_path / "model.gguf")
        new.write_bytes(b"a copy that has only begun")
    (template := tmp_path / "template.jinja").write_text(CHAT_TEMPLATE)
    with Server("-m", model, "--chat-template", template, *FLAGS) as server:
        expected = answer(server.wait_ready())
        shutil.copyfile(new, path)
        assert answer(server) == expected
        ids = server.post("/tokenize", {"content": "The cat"})["tokens"]
        assert server.post("/detokenize", {"tokens": ids})["content"].strip() == "The cat"
        status, reply = export(server)
        assert status == 500
        assert b"files have changed since the server started" in reply
        assert "restarting" not in server.log

        server.workers()["scheduler"].kill()
        assert server.process.wait(30) == 1
        assert f"{path} was overwritten after the server started" in server.log.splitlines()[-1]
        assert "Traceback" not in server.log


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("kind", ["bfloat16", "float32", "F32", "Q8_0"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gemma3_text"])
def test_a_loaded_model_holds_no_view_of_its_files(tmp_path, backend, kind, family):
    fields = {"moe_intermediate_size": 64} if family == "qwen3_moe" else {"num_attention_heads": 4}
    fields |= {"num_key_value_heads": 2, "torch_dtype": kind if kind.islower() else "float32"}
    model = write_checkpoint(tmp_path, family, **SIZES | fields)
    path = model / "model.safetensors"
    if kind.isupper():
        model = path = convert(model, tmp_path / "model.gguf", kind=kind)
    runner = load(model, backend, num_tokens=256)
    expected = score(runner, [1, 2, 3, 4])
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert score(runner, [1, 2, 3, 4]) == expected


def test_a_write_is_a_change_even_with_the_old_size_and_time_but_a_move_is_none(tmp_path):
    path = write_model(tmp_path / "model") / "model.safetensors"
    settings = snapshot_files(EngineSettings(model_path=str(path.parent)), tmp_path / "held")
    status, moved = path.stat(), path.rename(tmp_path / "moved")
    assert find_change(settings, reads_weights=True) is None
    shutil.copyfile(write_tuned(tmp_path / "tuned") / path.name, moved)
    os.utime(moved, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert f"{path} was overwritten" in find_change(settings, reads_weights=True)
    assert find_change(settings, reads_weights=False) is None


@pytest.mark.parametrize("layout", {layout[0]: layout for layout in LAYOUTS}.values())
def test_the_held_files_are_all_that_is_read_of_a_tokenizer(tmp_path, layout):
    def read(settings):
        files = TextFiles(settings)
        return files.tokenizer_json(), files.special_tokens(), files.chat_templates()

    for seed in range(4):
        (folder := tmp_path / str(seed)).mkdir()
        write_folder(folder, layout, random.Random(seed))
        settings = EngineSettings(model_path=str(folder), dummy_weight=True)
        assert read(snapshot_files(settings, tmp_path / "held")) == read(settings)


def test_a_model_under_a_relative_path_is_held(tmp_path, monkeypatch):
    """As the hub's cache is, if HF_HOME is relative."""
    folder = write_model(tmp_path / "cache" / "model")
    monkeypatch.chdir(tmp_path)
    settings = snapshot_files(EngineSettings(model_path="cache/model"), tmp_path / "own")
    assert settings.stamps[0].origin == str(folder / "config.json")
