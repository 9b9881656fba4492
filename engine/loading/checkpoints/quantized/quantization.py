"""Which of a model's matrices its config says are quantised, and how."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import translate
from functools import cached_property
from typing import Annotated, NamedTuple

from msgspec import Meta

from ....models.common.multimodal import HEADS, ROOTS
from ...formats.scheme import Scheme

LINEAR, EMBEDDING = "Linear", "Embedding"  # the classes of modules, which a config may name
TABLE = "ngram_embedding"
Size = Annotated[int, Meta(gt=0, lt=2**31)]
GroupSize = Annotated[int, Meta(ge=-1, lt=2**31)]  # -1 stands for a whole row
_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


class Rule(NamedTuple):
    """The modules that have a scheme, or none."""

    matches: Callable[[str], object]  # a spelling of the module's name, or its class
    scheme: Scheme | None


@dataclass(frozen=True)
class Quantization:
    method: str
    rules: Sequence[Rule]  # the first that matches decides
    others: Sequence[Scheme] = ()  # that the weights may have too, where the config leaves it open
    _found: dict[str, Scheme | None] = field(default_factory=dict)

    @cached_property
    def schemes(self) -> list[Scheme]:
        stated = (rule.scheme for rule in self.rules if rule.scheme)
        return list(dict.fromkeys([*stated, *self.others]))

    def scheme_of(self, tensor: str) -> Scheme | None:
        """A layer's experts are taken to be like its first."""
        module = _EXPERT.sub("0", tensor.removesuffix(".weight"))
        if module not in self._found:
            is_embedding = "embed" in module.rpartition(".")[2]
            names = [*_spellings(module), EMBEDDING if is_embedding else LINEAR]
            schemes = (rule.scheme for rule in self.rules if any(map(rule.matches, names)))
            self._found[module] = next(schemes, None)
        return self._found[module]


def named(names: Iterable[str]) -> Callable[[str], bool]:
    """Matches those modules, and all within them."""
    known = set(names)
    return lambda name: any(name.rsplit(".", n)[0] in known for n in range(name.count(".") + 1))


def matching(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Matches from the start of a name."""
    compiled = [re.compile(pattern) for pattern in patterns]
    return lambda name: any(pattern.match(name) for pattern in compiled)


def globbed(globs: Iterable[str]) -> Callable[[str], bool]:
    either = "|".join(map(translate, globs))  # there may be hundreds
    return matching([either] if either else [])


def _spellings(module: str) -> list[str]:
    """A config may name a multimodal model's parts otherwise than its weights do."""
    if module in HEADS:
        return list(HEADS)
    for root in sorted(ROOTS, key=len, reverse=True):
        if module.startswith(f"{root}."):
            return [other + module.removeprefix(root) for other in ROOTS]
    return [module]
