"""JSON that is encoded piece by piece."""

import json
import random

import pytest

from stoker.frontend.http.pieces import WRITE_BYTES, json_pieces, lazily, take_write


def random_value(rng, depth):
    if not depth or rng.random() < 0.3:
        return rng.choice([None, 1.5, "\0]", "é" * 9000])
    items = [random_value(rng, depth - 1) for _ in range(rng.choice([0, 1, 5, 9]))]
    return items if rng.random() < 0.7 else {str(i): each for i, each in enumerate(items)}


def lazy(value):
    if isinstance(value, dict):
        return {name: lazy(each) for name, each in value.items()}
    return map(lazy, value) if isinstance(value, list) else value


@pytest.mark.parametrize("seed", range(20))
def test_the_pieces_join_to_the_json(seed):
    value = random_value(random.Random(seed), 3)
    assert json.loads(b"".join(json_pieces(lazy(value)))) == value


def test_little_more_is_rendered_than_one_write_takes():
    rendered = []

    def render(number):
        rendered.append(number)
        return "x" * 1000

    pieces = json_pieces({"a": lazily(lambda _: {"b": lazily(render, range(10**6))}, range(99))})
    assert len(take_write(pieces)) >= WRITE_BYTES
    assert len(rendered) * 1000 < 1.5 * WRITE_BYTES
