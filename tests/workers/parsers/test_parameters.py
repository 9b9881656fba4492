"""The types that a schema gives to parameters that are written as bare text."""

import itertools

import pytest

from stoker.workers.parsers.parameters import TEXT, parameter_types

STRING = {"type": "string"}


@pytest.mark.parametrize(
    "reference", ["#/$defs/Page%5Bstr%5D", "#/$defs/a~1b~01", "#/$defs/either/anyOf/1"]
)
def test_a_reference_is_followed_however_its_pointer_is_spelled(reference):
    either = {"anyOf": [{"type": "null"}, STRING]}
    definitions = {"Page[str]": STRING, "a/b~1": STRING, "either": either}
    schema = {"properties": {"x": {"$ref": reference}}, "$defs": definitions}
    assert parameter_types(schema) == {"x": [TEXT]}


def test_a_faulty_keyword_spoils_no_other_parameter():
    keywords = ["$ref", "anyOf", "oneOf", "allOf", "const", "enum", "type"]
    values = [None, 7, "a", "#", "string", [], [7], [[]], [{}], {}, {"a": 1}]
    for first, second in itertools.combinations(itertools.product(keywords, values), 2):
        schema = {"properties": {"x": dict([first, second]), "y": STRING}}
        assert parameter_types(schema)["y"] == [TEXT]
