"""Loads a model onto the native kernels."""

from ...blueprint import Blueprint
from ...step import Runner
from ..kv_exchange import KvExchange
from ..threaded import ThreadedRunner
from ._native import PAGE_SIZE, Program
from .model import NativeModel
from .recorder import Recorder
from .sampler import NativeSampler
from .selection import choose_instruction_set

BYTES_PER_VALUE = 2  # of an unquantised weight, and of KV on its way in and out


def load(blueprint: Blueprint) -> Runner:
    config, shard, threads = blueprint.config, blueprint.shard, blueprint.threads
    instruction_set = choose_instruction_set()
    program = Program(
        instruction_set,
        threads,
        config.num_hidden_layers,
        len(shard.heads),
        len(shard.kv_heads),
        config.head_dim,
        blueprint.settings.kv_cache_dtype == "int8",
    )
    recorder = Recorder(program, quantize=blueprint.settings.quantization == "int8")
    logits = blueprint.build(recorder, BYTES_PER_VALUE)()
    model = NativeModel(program, logits, KvExchange(config, shard, BYTES_PER_VALUE))
    info = blueprint.size_pool(
        f"cpu ({instruction_set}, {threads} thread{'s' * (threads > 1)})",
        PAGE_SIZE,
        BYTES_PER_VALUE,
        blueprint.free_memory(),
        head_bytes=program.kv_head_bytes,
    )
    program.allocate_pool(info.num_pages)
    return ThreadedRunner(info, model, NativeSampler(program))
