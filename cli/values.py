"""Parses the values of flags."""

import argparse
import contextlib
from collections.abc import Callable, Mapping


def whole(lowest: int, highest: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.removeprefix("-").isdecimal() and lowest <= int(text) <= highest):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {lowest} to {highest}"
            )
        return int(text)

    return parse


def between(lowest: float, highest: float) -> Callable[[str], float]:
    return _number(lambda value: lowest <= value <= highest, f"from {lowest} to {highest}")


def positive(highest: int) -> Callable[[str], float]:
    return _number(lambda value: 0 < value <= highest, f"above 0 and at most {highest}")


def _number(is_allowed: Callable[[float], bool], bounds: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if is_allowed(float(text)):
                return float(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a number {bounds}")

    return parse


def text(given: str) -> str:
    try:
        given.encode()
    except UnicodeError:
        raise argparse.ArgumentTypeError("is not UTF-8 text") from None
    return given


def one_of(meanings: Mapping[str, str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in meanings:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(meanings)}")
        return meanings[text]

    return parse


def address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host.strip("[]") or "/" in host:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT")
    return host.strip("[]"), whole(1, 65535)(port)


def gpu_list(text: str) -> list[int]:
    gpus = [whole(0)(item.strip()) for item in text.split(",")]
    if len(set(gpus)) < len(gpus):
        raise argparse.ArgumentTypeError(f"{text!r} names a GPU twice")
    return gpus


def or_automatic(word: str, parse: Callable[[str], int]) -> Callable[[str], int | None]:
    return lambda text: None if text == word else parse(text)
