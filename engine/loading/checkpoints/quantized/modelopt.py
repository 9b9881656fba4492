"""Reads the config that NVIDIA's Model Optimizer writes, in either of its files."""

from collections import defaultdict

from msgspec import Struct, convert

from ....models.common.config import Fields
from ...formats.fp4 import MX_GROUP, NV_GROUP, Mxfp4, Nvfp4
from ...formats.fp8 import Fp8
from ...formats.integer_layouts import CompressedIntegers
from ...formats.scheme import PER_CHANNEL, PER_TENSOR, Grid, Scheme
from .fp8 import USUAL_BLOCKS
from .quantization import LINEAR, GroupSize, Quantization, Rule, globbed, named

MIXED = "MIXED_PRECISION"


class _Algorithm(Struct):
    quant_algo: str | None = None
    group_size: GroupSize | None = None

    def scheme(self) -> Scheme:
        name, size = self.quant_algo, max(self.group_size or 0, 0)
        if name in ("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8") and size in (0, NV_GROUP):
            return Nvfp4("weight", "weight_scale_2")
        if name in ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8") and size in (0, MX_GROUP):
            return Mxfp4("weight")
        if name in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
            return Fp8(PER_TENSOR if name == "FP8" else PER_CHANNEL)
        if name in ("FP8_PB_WO", "FP8_BLOCK_SCALES"):
            return Fp8(Grid(size, size) if size else USUAL_BLOCKS)
        if name == "W8A16":
            return CompressedIntegers(8, is_symmetric=True, grid=PER_CHANNEL, is_packed=False)
        raise ValueError(f"the algorithm {name!r}" + (f" in groups of {size}" if size else ""))


class _Config(_Algorithm):
    quantized_layers: dict[str, _Algorithm] | None = None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None  # its name in config.json


def read_modelopt(fields: Fields) -> Quantization:
    config = convert(fields.get("quantization") or fields, _Config)
    modules: dict[Scheme, list[str]] = defaultdict(list)
    for module, algorithm in (config.quantized_layers or {}).items():
        modules[algorithm.scheme()].append(module)
    rules = [Rule(named(names), scheme) for scheme, names in modules.items()]
    if config.quant_algo not in (None, MIXED):
        skipped = [*(config.exclude_modules or []), *(config.ignore or [])]
        globs = globbed(name for name in skipped if "*" in name)
        rules += [Rule(named(skipped), None), Rule(globs, None)]
        rules.append(Rule(named([LINEAR]), config.scheme()))
    return Quantization("modelopt", rules)
