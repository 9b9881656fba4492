"""Finds the method by which a folder's weights are quantised, or refuses it."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec

from .....hub.files import CONFIG, MODELOPT_CONFIG
from .....ipc.errors import StartupError
from ....models.common.config import Fields
from ....models.registry import read_fields, read_text_fields
from ...formats.fp4 import Mxfp4
from ...formats.fp8 import Fp8
from ...formats.scheme import PER_TENSOR
from .awq import read_awq
from .compressed_tensors import read_compressed_tensors
from .fp8 import read_fp8
from .gptq import read_gptq
from .modelopt import read_modelopt
from .quantization import TABLE, Quantization, Rule, matching


def read_mxfp4(_: Fields) -> Quantization:
    """gpt-oss's, which is for its stacked experts alone."""
    scheme = Mxfp4("weight_blocks", "weight_scales", is_by_block=True)
    return Quantization("mxfp4", [Rule(matching([r".*\.experts\.(gate_up|down)_proj$"]), scheme)])


METHODS: dict[str, Callable[[Fields], Quantization]] = {  # by quant_method
    "awq": read_awq,
    "compressed-tensors": read_compressed_tensors,
    "fbgemm_fp8": read_fp8,
    "fp8": read_fp8,
    "gptq": read_gptq,
    "modelopt": read_modelopt,
    "mxfp4": read_mxfp4,
}
REMEDY = "serve the model's BF16 weights, a GGUF file of it, or another quantisation"


def quantization_in(folder: Path) -> Quantization | None:
    path = folder / CONFIG
    model = read_text_fields(path)
    stated = model.get("quantization_config")
    if not stated and (folder / MODELOPT_CONFIG).exists():
        path = folder / MODELOPT_CONFIG
        stated = read_fields(path) | {"quant_method": "modelopt"}
    if not stated:
        return None
    try:
        fields = msgspec.convert(stated, Fields)
        method = _method(fields)
        if method not in METHODS or (method == "mxfp4" and model.get("model_type") != "gpt_oss"):
            what = f"{method!r} quantisation" if method else "quantisation (quantization_config)"
            raise StartupError(f"{path} asks for {what}, which is not supported; {REMEDY}")
        quantization = METHODS[method](fields | {"quant_method": method})
    except (msgspec.MsgspecError, re.error, OverflowError, RecursionError) as error:
        raise StartupError(f"cannot read the quantisation in {path}: {error}") from None
    except ValueError as error:
        raise StartupError(
            f"{path} asks for {method!r} quantisation with {error}, which is not supported; "
            f"{REMEDY}"
        ) from None
    if model.get("ple_embedding_dtype") != "float8_e4m3fn":
        return quantization
    table = Rule(lambda name: name.endswith(TABLE), Fp8(PER_TENSOR))
    return replace(quantization, rules=[table, *quantization.rules])


def _method(fields: Fields) -> str:
    if method := fields.get("quant_method"):
        return str(method).lower()
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in fields else ""
