"""Whatever has happened to stored files, they are refused or mean what they meant."""

import json
import random
import shutil
import zlib

from stoker.engine.cache.tiers.disk import records
from stoker.engine.cache.tiers.disk.errors import UnusableError
from stoker.engine.cache.tiers.disk.identity import canonical
from tests.engine.cache.tiers.disk.test_formats import EXPORT, TOKENS, VERSION_1, read_all
from tests.support.harness import Harness, text
from tests.support.mutations import damaged, mutated, seeds, spoilt_json


def outcome(read, source):
    try:
        return read(source)
    except UnusableError:
        return None


def with_odd_header(rng, data):
    """Well framed, unlike most damage to its bytes."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = spoilt_json(rng, json.loads(data[8:end]))
    return len(header).to_bytes(8, "little") + header + data[end:]


def with_odd_metadata(rng, data):
    """As a faulty writer would leave it: the checksum agrees."""
    end = 8 + int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8:end]), bytearray(data[end:])
    metadata = {name: str(value) for name, value in mutated(rng, header["__metadata__"]).items()}
    tokens, at = slice(*header["tokens"]["data_offsets"]), header["checksums"]["data_offsets"][0]
    body[at : at + 4] = zlib.crc32(canonical(metadata) + body[tokens]).to_bytes(4, "little")
    encoded = json.dumps(header | {"__metadata__": metadata}).encode()
    return len(encoded).to_bytes(8, "little") + encoded + body


def with_odd_fields(rng, data):
    """A pin's record, whose checksum agrees."""
    envelope = json.loads(data)
    pin = mutated(rng, envelope["pin"] | {"tokens": envelope["pin"]["tokens"][:3]})
    return json.dumps(envelope | {"pin": pin, "checksum": zlib.crc32(json.dumps(pin).encode())})


@seeds(1, 100)
def test_a_spoilt_kv_file_is_refused_or_means_the_same(tmp_path, seed):
    rng, path, data, expected = (
        random.Random(seed),
        tmp_path / "kv",
        EXPORT.read_bytes(),
        read_all(EXPORT),
    )
    for _ in range(1000):
        path.write_bytes(rng.choice([damaged, with_odd_header])(rng, data))
        assert outcome(read_all, path) in (None, expected)
    for _ in range(100):
        path.write_bytes(with_odd_metadata(rng, data))
        assert outcome(lambda path: read_all(path)[-1], path) in (None, expected[-1])


@seeds(1, 100)
def test_a_spoilt_pin_record_is_refused_or_means_the_same(seed):
    rng, (path,) = random.Random(seed), VERSION_1.rglob("*.json")
    data = path.read_bytes()
    expected = records.decode(data)
    assert expected.tokens == json.loads(data)["pin"]["tokens"] == TOKENS
    for _ in range(1500):
        assert outcome(records.decode, damaged(rng, data)) in (None, expected)


def spoil(rng, path, files):
    data, other = path.read_bytes(), rng.choice(files)
    match rng.randrange(7):
        case 0:
            path.write_bytes(damaged(rng, data))
        case 1 if path.suffix == ".json":
            path.write_text(with_odd_fields(rng, data))
        case 1:
            path.write_bytes(rng.choice([with_odd_header, with_odd_metadata])(rng, data))
        case 2:
            path.write_bytes(other.read_bytes() if other.is_file() else b"")
        case 3:
            path.rename(path.with_name(path.name + ".part"))
        case 4:
            path.unlink()
            path.mkdir()
        case 5:
            path.unlink()
            path.symlink_to(rng.choice([path.name, "nothing"]))
        case 6:
            path.unlink()


@seeds(1, 100)
def test_a_spoilt_cache_folder_changes_no_reply(tmp_path, seed):
    rng, prompts = random.Random(seed), [text(150, 0), text(150, 0)[:70] + text(30, 1), text(70, 2)]
    harness = Harness(folder=tmp_path / "whole", num_pages=40)
    harness.pin("rules", prompts[0])
    for prompt in prompts:
        harness.ask(prompt)
    harness.shut_down()
    counts = set()
    for round in range(25):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(round))
        files = sorted([*folder.rglob("*.safetensors"), *folder.rglob("*.json")])
        victims = rng.sample(files, 3)
        for path in victims[:2]:
            spoil(rng, path, files)
        harness = Harness(folder=folder, num_pages=40)
        if victims[2].is_file():  # behind the back of a running server
            spoil(rng, victims[2], files)
        counts.add(sum(harness.ask(prompt).num_cached_tokens for prompt in prompts))
        harness.check_replies()
        assert harness.pin("rules", prompts[0]).pin.num_tokens == len(prompts[0])
        harness.shut_down()
    assert len(counts) > 2, "what is still sound is used, and only that"
