import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from stoker.engine.cache.keys import pack
from stoker.engine.cache.pieces import Piece
from stoker.engine.cache.tiers.disk.kvfile import KvWriter
from stoker.engine.loading.fingerprint import make_kv_identity
from stoker.engine.models.common import config as model_config
from stoker.ipc.calls import ExportPin, Pinned
from stoker.ipc.settings import EngineSettings
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import load
from tests.support.fake_model import engine_info
from tests.support.gemma_checkpoints import E2B
from tests.support.harness import Harness, text

PROMPT = text(300, 0)
WITH_SNAPSHOTS = {"qwen3_5_text": {}, "gemma4_text": E2B, "qwen4_exp_text": {}, "gpt_oss": {}}


@pytest.fixture
def weights(tmp_path):
    return write_checkpoint(tmp_path / "model")


def start(weights, backend, folder=None):
    runner = load(weights, backend, num_tokens=1024)
    identity = make_kv_identity(EngineSettings(model_path=str(weights)), runner.info)
    return Harness(runner, folder=folder, identity=identity, block_tokens=256)


def fingerprint(weights):
    return make_kv_identity(EngineSettings(model_path=str(weights)), engine_info()).fingerprint


def check_stored(weights, folder, writer, reader, between=lambda: None):
    first, path = start(weights, writer, folder / "cache"), str(folder / "kv")
    first.pin("rules", PROMPT[:280])
    first.call(ExportPin, name="rules", path=path)
    first.ask(PROMPT, 0)
    first.shut_down()
    between()
    options = {"temperature": 0.0, "logprobs": 3}
    expected = start(weights, reader).ask(PROMPT, 1, **options)
    restored, imported = start(weights, reader, folder / "cache"), start(weights, reader)
    assert imported.pin("rules", path).num_cached_tokens == 279
    for harness, num_cached in [(restored, 299), (imported, 280)]:
        reply = harness.ask(PROMPT, 1, **options)
        assert reply.num_cached_tokens == num_cached
        assert reply.logprobs[0].top_logprobs == pytest.approx(
            expected.logprobs[0].top_logprobs, rel=0, abs=0 if writer == reader == "cpu" else 0.05
        )
    return safe_open(path, "numpy").metadata()["version"]


@pytest.mark.parametrize("writer", ["cpu", "reference"])
@pytest.mark.parametrize("reader", ["cpu", "reference"])
def test_restored_and_imported_kv_give_the_same_logprobs(weights, tmp_path, writer, reader):
    assert check_stored(weights, tmp_path, writer, reader) == "1"


@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        ("cpu", "cpu"),
        pytest.param("cpu", "reference", marks=pytest.mark.slow),
        pytest.param("reference", "cpu", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("family", WITH_SNAPSHOTS)
def test_so_do_restored_and_imported_snapshots(tmp_path, family, writer, reader):
    weights = write_checkpoint(tmp_path / "model", family, **WITH_SNAPSHOTS[family])
    assert check_stored(weights, tmp_path, writer, reader) == "2"


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("value", [-3e38, 1e9])
def test_an_imported_state_of_any_numbers_harms_only_its_own_replies(tmp_path, value):
    """Qwen4-Exp's has tokens in it, by which rows of a table are looked up."""
    harness = start(write_checkpoint(tmp_path / "model", "qwen4_exp_text"), "cpu")
    identity, path = harness.engine.context.identity, tmp_path / "kv"
    kv, state = Piece("all", 0, 4), Piece("state", 2, 3)
    expected = harness.ask(PROMPT[:9], 1, temperature=0.0, logprobs=1)
    with path.open("wb") as file:
        writer = KvWriter(file, identity, pack(PROMPT[:4]), [kv, state], snapshots=[3])
        writer.append(bytes(identity.sizes.num_bytes(kv)))
        writer.append(np.full(identity.layout.state_values, value, "<f4").tobytes())
    answer = harness.pin("odd", str(path), namespace="other")
    assert (
        answer.num_cached_tokens == 3 if isinstance(answer, Pinned) else "finite" in answer.message
    )
    assert harness.ask(PROMPT[:9], 1, temperature=0.0, logprobs=1) == expected


@pytest.mark.parametrize(("before", "after", "version"), [(0, 2, "1"), (4, 1, "2")])
def test_files_serve_any_number_of_window_tables(tmp_path, monkeypatch, before, after, version):
    """With none, a pool writes what the first release did."""

    def use_tables(count):
        monkeypatch.setattr(model_config, "count_window_tables", lambda layers: count)

    shape = {"num_hidden_layers": 6, "sliding_window_pattern": 3}
    weights = write_checkpoint(tmp_path / "model", "gemma3_text", **shape)
    use_tables(before)
    assert check_stored(weights, tmp_path, "cpu", "cpu", lambda: use_tables(after)) == version


def test_the_fingerprint_tells_a_model_from_one_with_a_single_weight_changed(weights):
    before, tensors = fingerprint(weights), load_file(weights / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    (weights / "model.safetensors").unlink()
    names = list(tensors)
    for number, part in enumerate([names[5:], names[:5]]):
        save_file({name: tensors[name] for name in part}, weights / f"{number}.safetensors")
    places = {name: f"{name in names[:5]:d}.safetensors" for name in names}
    (weights / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert fingerprint(weights) == before, "the same weights in other files"
    tensors[names[0]].view(torch.int16).view(-1)[777] ^= 1
    save_file({name: tensors[name] for name in names[:5]}, weights / "1.safetensors")
    assert fingerprint(weights)["weights"] != before["weights"]


def test_the_fingerprint_is_spelled_as_in_stored_files(tmp_path):
    config = json.loads((write_checkpoint(tmp_path) / "config.json").read_text())
    config["rope_scaling"] = {"rope_type": "llama3", "factor": 8}
    config["rope_scaling"]["original_max_position_embeddings"] = 8192
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file({"w": torch.ones(2, 3)}, tmp_path / "model.safetensors")
    assert fingerprint(tmp_path) == {
        "architecture": "llama layers=2 hidden=160 mlp=296 heads=6 kv_heads=3 head_dim=64 "
        "bias=0 eps=1e-05",
        "weights": "bfb32b287a4de6324cb927f80ba91b32494319b6387bf11be5b5f0e9d77cd060",
        "quantization": "none",
        "rope": "llama3 theta=10000 factor=8 low=1 high=4 original=8192",
    }
