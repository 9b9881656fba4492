"""Reads the quantization_config of AWQ."""

from msgspec import Struct, convert

from ....models.common.config import Fields
from ....models.common.multimodal import HEADS
from ...formats.integer_layouts import Awq
from ...formats.scheme import Grid
from .quantization import LINEAR, GroupSize, Quantization, Rule, named


class _Config(Struct):
    bits: int = 4
    group_size: GroupSize = 128
    zero_point: bool = True
    version: str | None = None
    format: str | None = None  # its newer name
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None


def read_awq(fields: Fields) -> Quantization:
    config = convert(fields, _Config)
    for layout in filter(None, (config.version, config.format)):
        if layout.lower() != "gemm":
            raise ValueError(f"the layout {layout!r}")
    if config.backend == "llm-awq":
        raise ValueError("the layout of 'llm-awq'")
    scheme = Awq(config.bits, not config.zero_point, Grid(1, max(config.group_size, 0)))
    skipped = config.modules_to_not_convert or []
    return Quantization(
        "awq",
        [
            Rule(named(HEADS), None),
            Rule(lambda name: any(part in name for part in skipped), None),
            Rule(named([LINEAR]), scheme),
        ],
    )
