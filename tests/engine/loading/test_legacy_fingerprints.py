"""The fingerprints under which the first release stored the models that it misread."""

import json
import shutil

import pytest
from safetensors.torch import save_file

from stoker.engine.loading.fingerprint import make_kv_identity
from stoker.hub.snapshot import snapshot_files
from stoker.ipc.settings import EngineSettings
from tests.support.fake_model import engine_info
from tests.support.folders import HEAD, Folder
from tests.support.gguf_files import convert

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GGUF_YARN = {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 64}
SIZES = "layers=2 hidden=32 mlp=32 heads=4 kv_heads=2 head_dim=16 bias=0 eps=1e-05"
EXPERTS = "experts=6 top_k=2 expert_mlp=104 normalize=1 routed=11"


def model_at(path):
    return make_kv_identity(EngineSettings(model_path=str(path)), engine_info())


def misread_parts(model):
    former = model.former.fingerprint if model.former else {}
    return {name: part for name, part in former.items() if part != model.fingerprint[name]}


@pytest.mark.parametrize(
    ("family", "fields", "stored"),  # as that release wrote them into its files
    [
        ("llama", {}, {}),
        ("llama", {"tie_word_embeddings": True}, {}),  # the head has no part in the KV
        ("qwen2", {"rope_scaling": YARN, "rope_theta": 1e6}, {}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8}}, {}),
        ("qwen3_moe", {"layer_types": ["sliding_attention"] * 2}, {}),  # which it refused
        (
            "qwen2",
            {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 1e6}},
            {
                "rope": "yarn theta=10000 factor=4 fast=32 slow=1 truncate=1 original=64 "
                "magnitude=1.13862944"
            },
        ),
        (
            "llama",
            {"rope_scaling": {"rope_type": "llama3", "factor": 8}},
            {"rope": "llama3 theta=10000 factor=8 low=1 high=4 original=8192"},
        ),
        (
            "qwen3_moe",
            {"use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"]},
            {"architecture": f"qwen3_moe {SIZES} window=4096 sliding=01 {EXPERTS}"},
        ),
    ],
)
def test_the_former_fingerprint_of_a_folder(tmp_path, family, fields, stored):
    folder = Folder(tmp_path, family).without("rope_theta").stating(**fields)
    assert misread_parts(model_at(folder.save())) == stored


def test_the_former_fingerprint_of_a_gguf_file(tmp_path):
    def misread(family, rope):
        keys = {f"llama.rope.{key}": value for key, value in rope.items()}
        folder = Folder(tmp_path, family).path
        return misread_parts(model_at(convert(folder, tmp_path / "a.gguf", keys)))

    assert misread("llama", GGUF_YARN) == {}
    assert misread("llama", GGUF_YARN | {"scaling.yarn_attn_factor": 0.875}) == {
        "rope": "yarn theta=10000 factor=4 fast=32 slow=1 truncate=1 original=64 magnitude=0.875"
    }
    assert misread("mistral", {})["architecture"].startswith("mistral ")


@pytest.mark.parametrize("has_index", [False, True])
def test_the_former_weights_are_those_that_overrode_the_model(tmp_path, has_index):
    old = Folder(tmp_path / "old").storing(HEAD, 64, 32)
    path = Folder(tmp_path / "new").path
    shutil.copy(old.save() / "model.safetensors", path / "model_old.safetensors")
    if has_index:
        save_file({"unread": old.weights[HEAD]}, path / "other.safetensors")
        places = dict.fromkeys(old.weights, "model_old.safetensors")
        (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    held = make_kv_identity(
        snapshot_files(EngineSettings(model_path=str(path)), tmp_path / "held"), engine_info()
    )
    assert misread_parts(held) == {"weights": model_at(old.path).fingerprint["weights"]}


@pytest.mark.parametrize("index", ["", "{}", '{"weight_map": 1}', '{"weight_map": {"a": "gone"}}'])
def test_a_folder_that_it_could_not_load_has_no_former_model(tmp_path, index):
    (Folder(tmp_path).path / "model.safetensors.index.json").write_text(index)
    assert model_at(tmp_path).former is None
