"""Varied JSON schemas for the benchmark of structured output, by what each describes."""

from typing import Any

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
SHORT: Schema = {"type": "string", "minLength": 1, "maxLength": 24}
FLAG: Schema = {"type": "boolean"}


def _object(optional: tuple[str, ...] = (), **properties: Schema) -> Schema:
    required = [name for name in properties if name not in optional]
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def _array(items: Schema, fewest: int = 1, most: int = 3) -> Schema:
    return {"type": "array", "items": items, "minItems": fewest, "maxItems": most}


def _range(kind: str, lowest: float, highest: float) -> Schema:
    return {"type": kind, "minimum": lowest, "maximum": highest}


def _text(**constraints: str) -> Schema:
    return TEXT | constraints


_POINT = _object(x=_range("integer", -99, 99), y=_range("integer", -99, 99))
_FOLDER = _object(name=SHORT, folders=_array({"$ref": "#/$defs/folder"}, 0, 2))

SCHEMAS: dict[str, Schema] = {
    "a person": _object(name=TEXT, age=_range("integer", 0, 120), married=FLAG),
    "a book, in any fields": {"type": "object"},
    "a review's sentiment": {"enum": ["positive", "neutral", "negative"]},
    "a list of fruits": _array(SHORT, 2, 5),
    "a place on Earth": _object(lat=_range("number", -90, 90), lon=_range("number", -180, 180)),
    "a meeting": _object(title=SHORT, day=_text(format="date"), start=_text(format="time")),
    "an account": _object(id=_text(format="uuid"), address=_text(format="ipv4")),
    "a flight": _object(number=_text(pattern="^[A-Z]{2}[0-9]{3,4}$"), gate=_text(pattern="^[A-F]")),
    "a song": _object(("album", "year"), title=SHORT, album=SHORT, year=_range("integer", 1, 2030)),
    "a pet": _object(name=SHORT, owner={"type": ["string", "null"]}),
    "a shop's order": _object(items=_array(_object(name=SHORT, count=_range("integer", 1, 9)))),
    "a line": _object(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"})
    | {"$defs": {"point": _POINT}},
    "a tree of folders": {"$ref": "#/$defs/folder", "$defs": {"folder": _FOLDER}},
    "a shape": {
        "oneOf": [
            _object(kind={"const": "circle"}, radius=_range("integer", 1, 99)),
            _object(kind={"const": "box"}, corner=_POINT),
        ]
    },
    "a setting": _object(key=SHORT, value={"anyOf": [SHORT, FLAG, _range("integer", 0, 999)]}),
    "a name, a rank and a flag, as a list": {
        "type": "array",
        "prefixItems": [SHORT, _range("integer", 1, 10), FLAG],
        "minItems": 3,
        "maxItems": 3,
    },
    "the players' scores": {
        "type": "object",
        "additionalProperties": _range("integer", 0, 100),
        "maxProperties": 4,
    },
    "a matrix of digits": _array(_array(_range("integer", 0, 9), 3, 3), 3, 3),
    "a price": _object(
        cents={"allOf": [_range("integer", 0, 9999), {"multipleOf": 5}]},
        currency={"enum": ["€", "$", "円"]},
    ),
    "a recipe": _object(dish=TEXT, steps=_array(TEXT), facts=_object(vegan=FLAG, note=SHORT)),
}
