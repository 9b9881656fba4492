"""Loads a model onto the native kernels."""

from functools import partial

from ...loading.formats.gguf_blocks import CPU_KINDS
from ...loading.memory import MemoryNeeds
from ...loading.rank_setup import RankSetup
from ...loading.weights import load_weights
from ...step import Runner
from ..common.kv_exchange import KvExchange
from ..common.threaded import ThreadedRunner
from ._native import PAGE_SIZE, Program
from .layers import RecordingLayers
from .model import NativeModel
from .sampler import NativeSampler
from .selection import choose_instruction_set

BYTES_PER_VALUE = 2  # of an unquantised weight, and of KV on its way in and out
INT8_BYTES = 1.07  # for a weight and its share of a scale, under --quantization int8


def load(setup: RankSetup) -> Runner:
    instruction_set, threads = choose_instruction_set(), setup.threads
    program = _new_program(setup, instruction_set, threads)
    recorder = RecordingLayers(program, quantize=setup.settings.quantization == "int8")
    forward, plan = load_weights(setup, recorder, partial(needs, chosen=instruction_set))
    exchange = KvExchange(setup.config, setup.shard, BYTES_PER_VALUE)
    model = NativeModel(program, forward(), exchange)
    name = f"cpu ({instruction_set}, {threads} thread{'s' * (threads > 1)})"
    info = plan.measured(setup.free_memory()).info(name)
    program.allocate_pool(info.num_pages)
    return ThreadedRunner(info, model, model, NativeSampler(program))


def needs(setup: RankSetup, chosen: str | None = None) -> MemoryNeeds:
    """The form of KV depends on the `chosen` instruction set."""
    settings, program = setup.settings, _new_program(setup, chosen or choose_instruction_set(), 1)
    savings = [
        name for name in ("kv_cache_dtype", "quantization") if getattr(settings, name) != "int8"
    ]
    return MemoryNeeds(
        page_size=PAGE_SIZE,
        token_bytes=sum(2 * each.num_kv_heads for each in setup.kv_layout.layers)
        * program.kv_head_bytes,
        value_bytes=BYTES_PER_VALUE,
        bytes_per_weight=INT8_BYTES if settings.quantization == "int8" else BYTES_PER_VALUE,
        kept_formats=CPU_KINDS,
        savings=dict.fromkeys(savings, "int8"),
    )


def _new_program(setup: RankSetup, instruction_set: str, threads: int) -> Program:
    layers, _, kv_heads, head_dim = setup.kv_layout.token_shape
    shape = layers, setup.num_heads, kv_heads, head_dim
    return Program(instruction_set, threads, *shape, setup.settings.kv_cache_dtype == "int8")
