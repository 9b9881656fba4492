import json
import random

import pytest

from stoker.frontend.errors import ApiError
from stoker.frontend.http import json_shape
from stoker.frontend.http.json_shape import JsonShape


def any_value(rng, depth):
    def text():
        return "".join(rng.choices('\\\\""[]{},:é\n', k=rng.randint(0, 5)))

    items = [any_value(rng, depth - 1) for _ in range(rng.randint(0, 3) if depth else 0)]
    return rng.choice([text(), 1, items, items, {text(): item for item in items}])


def measure(value):
    """Its depth, and its arrays, objects and fields."""
    if not isinstance(value, list | dict):
        return 0, 0
    inner = [measure(item) for item in (value.values() if isinstance(value, dict) else value)]
    own = 1 + len(value) * isinstance(value, dict)
    return 1 + max((depth for depth, _ in inner), default=0), own + sum(n for _, n in inner)


def follow(data, rng):
    shape = JsonShape()
    while data:
        cut = rng.randint(1, 9)
        shape.feed(data[:cut])
        data = data[cut:]
    return shape


def test_the_shape_is_that_of_the_parsed_value_wherever_the_text_is_cut(monkeypatch):
    rng = random.Random(0)
    for _ in range(300):
        value = [any_value(rng, 4)]
        data, (depth, num_nodes) = json.dumps(value, ensure_ascii=False).encode(), measure(value)
        monkeypatch.setattr(json_shape, "MAX_JSON_DEPTH", depth)
        assert follow(data, rng).num_nodes == num_nodes, data
        monkeypatch.setattr(json_shape, "MAX_JSON_DEPTH", depth - 1)
        with pytest.raises(ApiError, match="nested"):
            follow(data, rng)
