"""Seeded damage to JSON values and to bytes, for property tests."""

import copy
import json

import pytest

NUMBERS = [0, 1, 2, 3, -1, -2, 7, 64, 515, 2**16, 2**31 - 1, 2**31, 2**32, 2**63 - 1, 2**63]
NUMBERS += [2**64, 10**30, 10**400, -(2**63) - 1, 0.0, 0.5, 1.5, -0.5, 1e-40, 5e-324, 1e39, 1e308]
TEXTS = ["", " ", "a", "1", "-1", "\0", "\r\n", "é🦊", "../a", "{", "{}", "{{ 1/0 }}", "%s", "(["]
TEXTS += ["<s>", "<|end|>", "</think>", "\uffff", "\u202e", "a" * 300, "9" * 5000]
ODD_VALUES = [*NUMBERS, *TEXTS, None, True, False, [], {}, [[]], [None], [1], ["a"], [{}]]
ODD_VALUES += [[1, "a"], {"": ""}, {"1": 1}, {"a": None}, {"type": "a"}, {"a": {"a": [{}]}}]


def seeds(quick, many):
    """Gives a test its `seed`: the first few in every run, and the rest with `-m slow`."""
    later = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, many)]
    return pytest.mark.parametrize("seed", [*range(quick), *later])


def odd_value(rng, like=None):
    """Half of the time of the same type, which gets further past a reader's checks."""
    pool = {int: NUMBERS, float: NUMBERS, str: TEXTS}.get(type(like), ODD_VALUES)
    return copy.deepcopy(rng.choice(rng.choice([pool, ODD_VALUES])))


def mutated(rng, document, times=1):
    """A copy with values replaced, dropped, doubled, nested or moved, at any depth."""
    document = copy.deepcopy(document)
    for _ in range(times):
        if not (places := list(_places(document))):
            break
        parent, key = rng.choice(places)
        value, kind = parent[key], rng.randrange(10)
        if kind == 0:
            del parent[key]
        elif kind == 1:
            parent[key] = value * 2 if isinstance(value, list | str) else [value]
        elif kind == 2:
            other, other_key = rng.choice(places)
            parent[key] = copy.deepcopy(other[other_key])
        else:
            parent[key] = odd_value(rng, like=value)
    return document


def damaged(rng, data, head=500):
    """Cut short, or with a few bytes changed: half of the time within the first `head`."""
    at = rng.randrange(rng.choice([min(head, len(data)), len(data)]))
    return rng.choice(
        [
            data[:at],
            data[:at] + data[at + 1 :],
            data[:at] + rng.randbytes(1) + data[at:],
            data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
            data[:at] + bytes([rng.choice(b'0123456789-"{[,')]) + data[at + 1 :],
            data[:at] + rng.choice([b"\0", b"\x7f", b"\xff"]) * 4 + data[at + 4 :],
        ]
    )


def spoilt_json(rng, document):
    """The bytes of a mutated document. Now and then they are no JSON, or nest very deeply."""
    kind = rng.randrange(20)
    data = json.dumps(mutated(rng, document, rng.choice([1, 1, 2, 3]))).encode()
    if kind == 0:
        return damaged(rng, data)
    if kind == 1:
        depth = rng.choice([50, 300, 900, 5000])
        nest = rng.choice([b"[" * depth + b"]" * depth, b'{"a":' * depth + b"1" + b"}" * depth])
        raw = rng.choice([nest, nest, b"NaN", b"1e999", b'"\\ud800"', b'"\xff"'])
        return _with_raw_value(rng, document, raw)
    if kind == 2 and rng.random() < 0.3:
        return json.dumps(odd_value(rng)).encode()
    return data


def _with_raw_value(rng, document, raw):
    document = copy.deepcopy(document)
    parent, key = rng.choice(list(_places(document)) or [(document, "a")])
    parent[key] = "the place"
    return json.dumps(document).encode().replace(b'"the place"', raw)


def _places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
