"""Reads the quantization_config of FP8, as transformers, AutoFP8 and FBGEMM write it."""

from collections.abc import Callable

from msgspec import UNSET, Struct, UnsetType, convert

from ....models.common.config import Fields
from ....models.common.multimodal import HEADS
from ...formats.fp8 import Fp8
from ...formats.scheme import PER_CHANNEL, PER_TENSOR, Grid
from .quantization import LINEAR, Quantization, Rule, Size, globbed, named

USUAL_BLOCKS = Grid(128, 128)


class _Config(Struct):
    quant_method: str
    fmt: str | None = None
    weight_block_size: tuple[Size, Size] | UnsetType | None = UNSET
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None
    modules_to_convert: list[str] | None = None  # embeddings


def read_fp8(fields: Fields) -> Quantization:
    config = convert(fields, _Config)
    if config.fmt not in (None, "e4m3"):
        raise ValueError(f"the float type {config.fmt!r}")
    if config.weight_block_size:
        grids = [Grid(*config.weight_block_size)]
    elif config.quant_method == "fbgemm_fp8":
        grids = [PER_CHANNEL]
    else:  # where it is left out, transformers means blocks and AutoFP8 does not
        grids = [PER_TENSOR, PER_CHANNEL, USUAL_BLOCKS]
    scheme, *others = map(Fp8, grids)
    skipped = [*HEADS, *(config.modules_to_not_convert or []), *(config.ignored_layers or [])]
    rules = [
        Rule(_among(skipped), None),
        Rule(_among(config.modules_to_convert or []), Fp8(PER_TENSOR)),
        Rule(named([LINEAR]), scheme),
    ]
    return Quantization("fp8", rules, others)


def _among(parts: list[str]) -> Callable[[str], bool]:
    """Matches names that have one of these between their dots. A * stands for anything."""
    is_plain = named(parts)
    fits = globbed(glob for part in parts if "*" in part for glob in (part, f"{part}.*"))

    def matches(name: str) -> bool:
        ends = (name.split(".", n)[-1] for n in range(name.count(".") + 1))
        return any(is_plain(end) or fits(end) for end in ends)

    return matches
