"""The stored formats. Every later release must open the files in version-1/ as they are."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from stoker.engine.cache.keys import pack
from stoker.engine.cache.pieces import Piece
from stoker.engine.cache.tiers.disk.kvfile import KvFile, KvWriter
from tests.support.fake_model import kv_identity
from tests.support.harness import Harness

VERSION_1 = Path(__file__).with_name("version-1")
EXPORT = VERSION_1 / "export.safetensors"
TOKENS = [number % 47 for number in range(260)]


def read_all(path):
    file = KvFile(path, kv_identity())
    file.verify()
    return file.tokens, file.start, file.prefix, *map(file.read, file.pieces)


def resaved(folder, change=lambda tensors: None, **metadata):
    """By the library, with the checksums that docs/kv-format.md describes."""
    tensors = load_file(EXPORT)
    change(tensors)
    metadata = safe_open(EXPORT, "numpy").metadata() | metadata
    lines = "".join(f"{name}={value}\n" for name, value in sorted(metadata.items()))
    spans = [lines.encode() + tensors["tokens"].tobytes()]
    spans += [tensors["kv"][start : start + 256].tobytes() for start in (0, 256)]
    tensors["checksums"] = np.array([zlib.crc32(span) for span in spans], np.uint32)
    save_file(tensors, folder / "resaved", metadata)
    return folder / "resaved"


def test_a_version_1_export_is_imported():
    harness = Harness()
    assert harness.pin("rules", str(EXPORT)).num_cached_tokens == 259
    harness.ask([*TOKENS, 1])
    harness.check_replies()


def test_a_version_1_cache_folder_is_read(tmp_path):
    shutil.copytree(VERSION_1 / "cache", tmp_path, dirs_exist_ok=True)
    harness = Harness(folder=tmp_path, block_tokens=256)
    pin = harness.pins("tenant")["règles"]
    assert (pin.num_tokens, pin.on_disk, pin.created_at, pin.expires_at) == (260, True, 10, 70)
    assert harness.ask([*TOKENS, 1], cache={"namespace": "tenant"}).num_cached_tokens == 260
    assert harness.runner.num_chunk_tokens <= 2
    harness.check_replies()


def test_the_library_reads_what_we_write_and_we_read_what_it_writes(tmp_path):
    tensors = load_file(EXPORT)
    with (tmp_path / "ours").open("wb") as file:
        writer = KvWriter(file, kv_identity(), pack(TOKENS), [Piece("all", 0, 260)])
        writer.append(tensors["kv"][:256].tobytes())
        writer.append(tensors["kv"][256:].tobytes())
    ours = load_file(tmp_path / "ours")
    assert (ours["tokens"].tolist(), ours["kv"].shape) == (TOKENS, (260, 1, 2, 1, 4))
    assert read_all(tmp_path / "ours") == read_all(resaved(tmp_path)) == read_all(EXPORT)


def test_float32_kv_is_converted(tmp_path):
    wide = resaved(tmp_path, lambda tensors: tensors.update(kv=tensors["kv"].astype(np.float32)))
    assert read_all(wide) == read_all(EXPORT)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"version": "3"}, "version 3 of the format"),
        ({"version": "one"}, "no valid version"),
        ({"format": "pt"}, "not a Stoker KV file"),
        ({"weights": "tuned"}, "another model: its fingerprint has the weights 'tuned'"),
        ({"kv_quantization": "fp8"}, "kv_quantization"),
        ({"kv_window": "4096"}, "kv_window"),
        ({"start": "256"}, "not a whole prefix"),
        ({"start": "-1"}, "no valid start"),
        ({"change": lambda tensors: tensors["tokens"].fill(-1)}, "outside the vocabulary"),
        ({"change": lambda tensors: tensors["kv"][259].fill(np.inf)}, "not finite"),
        ({"change": lambda t: t.update(kv=t["kv"].reshape(260, 1, 2, 2, 2))}, "has the shape"),
        ({"change": lambda t: t.update(tokens=t["tokens"][1:])}, "do not agree"),
    ],
)
def test_an_import_is_refused_with_the_reason(tmp_path, changes, reason):
    harness = Harness()
    refused = harness.pin("rules", str(resaved(tmp_path, **changes)))
    assert refused.reason == "invalid"
    assert reason in refused.message
    assert not harness.runner.plans


def test_files_of_a_later_release_are_neither_used_nor_deleted(tmp_path, caplog):
    shutil.copytree(VERSION_1 / "cache", tmp_path, dirs_exist_ok=True)
    paths = [*tmp_path.rglob("*.safetensors"), *tmp_path.rglob("*.json")]
    for path in paths:
        data = path.read_bytes().replace(b'"version":"1"', b'"version":"3"')
        path.write_bytes(data.replace(b'"version":1', b'"version":3'))
    assert not Harness(folder=tmp_path).pins("tenant")
    assert caplog.text.count("version 3 of the format") == len(paths) == 3
    assert all(path.exists() for path in paths)
