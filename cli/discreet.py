"""A parser whose errors leave out what may be a key, as after a misspelt or misplaced flag."""

import argparse
import re
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn


class DiscreetParser(argparse.ArgumentParser):
    def __init__(self, arguments: Sequence[str], **options: Any) -> None:
        super().__init__(**options)
        self._secrets = list(_possible_keys(arguments))

    def error(self, message: str) -> NoReturn:
        for secret in self._secrets:
            message = re.sub(rf"(?<![^\s='\"]){re.escape(secret)}(?![^\s'\"])", "***", message)
        super().error(message)


def _possible_keys(arguments: Sequence[str]) -> Iterator[str]:
    """All from a flag that speaks of keys to the next flag."""
    is_key = False
    for word in arguments:
        flag, _, value = word.partition("=")
        is_key_flag = bool(re.fullmatch(r"-.*(key.*|api)", flag, re.IGNORECASE))
        if is_key_flag or re.fullmatch(r"--.*|-[a-z]{1,3}", word):
            is_key, word = is_key_flag, value
        if is_key and word:
            yield word
