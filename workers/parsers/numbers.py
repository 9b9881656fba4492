"""Keeps a schema to the integers that llguidance, which reads numbers as doubles, has exactly."""

from typing import Any

LARGEST = 2**53
UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def with_exact_numbers(schema: Any) -> Any:
    """A range, such as an int64's, is narrowed. Raises `ValueError` where that cannot help."""
    if isinstance(schema, list):
        return list(map(with_exact_numbers, schema))
    if isinstance(schema, dict):
        return {keyword: _value_of(keyword, value) for keyword, value in schema.items()}
    return schema


def _value_of(keyword: str, value: Any) -> Any:
    if keyword in NAMED_SCHEMAS and isinstance(value, dict):
        return {name: with_exact_numbers(own) for name, own in value.items()}
    if keyword in UPPER_BOUNDS + LOWER_BOUNDS and isinstance(value, int):
        value = min(value, LARGEST) if keyword in UPPER_BOUNDS else max(value, -LARGEST)
    elif keyword not in ("const", "enum"):
        return with_exact_numbers(value)
    _check(keyword, value)
    return value


def _check(keyword: str, value: Any) -> None:
    if isinstance(value, int) and abs(value) > LARGEST:
        raise ValueError(f"{keyword!r} has an integer beyond 2^53, which cannot be enforced")
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _check(keyword, item)
