"""Loads a model onto the native kernels."""

from functools import partial

from ...blueprint import Blueprint
from ...memory import Needs
from ...step import Runner
from ...weights.footprint import CPU_KINDS, INT8_BYTES
from ..kv_exchange import KvExchange
from ..threaded import ThreadedRunner
from ..weights import load_weights
from ._native import PAGE_SIZE, Program
from .model import NativeModel
from .recorder import Recorder
from .sampler import NativeSampler
from .selection import choose_instruction_set

BYTES_PER_VALUE = 2  # of an unquantised weight, and of KV on its way in and out


def load(blueprint: Blueprint) -> Runner:
    instruction_set, threads = choose_instruction_set(), blueprint.threads
    program = _new_program(blueprint, instruction_set, threads)
    recorder = Recorder(program, quantize=blueprint.settings.quantization == "int8")
    forward, plan = load_weights(blueprint, recorder, partial(needs, chosen=instruction_set))
    exchange = KvExchange(blueprint.config, blueprint.shard, BYTES_PER_VALUE)
    model = NativeModel(program, forward(), exchange)
    name = f"cpu ({instruction_set}, {threads} thread{'s' * (threads > 1)})"
    info = plan.measured(blueprint.free_memory()).info(name)
    program.allocate_pool(info.num_pages)
    return ThreadedRunner(info, model, NativeSampler(program))


def needs(blueprint: Blueprint, chosen: str | None = None) -> Needs:
    """The form of KV depends on the `chosen` instruction set."""
    settings = blueprint.settings
    savings = [
        name for name in ("kv_cache_dtype", "quantization") if getattr(settings, name) != "int8"
    ]
    return Needs(
        page_size=PAGE_SIZE,
        head_bytes=_new_program(blueprint, chosen or choose_instruction_set(), 1).kv_head_bytes,
        value_bytes=BYTES_PER_VALUE,
        bytes_per_weight=INT8_BYTES if settings.quantization == "int8" else BYTES_PER_VALUE,
        kept_formats=CPU_KINDS,
        savings=dict.fromkeys(savings, "int8"),
    )


def _new_program(blueprint: Blueprint, instruction_set: str, threads: int) -> Program:
    config, shard = blueprint.config, blueprint.shard
    shape = config.num_hidden_layers, len(shard.heads), len(shard.kv_heads), config.head_dim
    return Program(instruction_set, threads, *shape, blueprint.settings.kv_cache_dtype == "int8")
