"""Loads a model onto the GPU and gives the KV pool the memory that is measured to be left."""

import gc

import flashinfer
import torch
from msgspec.structs import replace

from ....ipc.errors import StartupError
from ....ipc.sampling import Sampling
from ....ipc.sequences import EngineInfo
from ...blueprint import Blueprint
from ...step import MAX_SCORED_TOKENS, Admission, Chunk, Runner, StepPlan
from ..kv_exchange import KvExchange
from .heads import PAGE_SIZE, Heads
from .layers import CudaLayers
from .pages import PAGES_AT_ONCE
from .runner import CudaRunner, Model

DEFAULT_GRAPH_MAX_BS = 256


def load(blueprint: Blueprint, dtype: torch.dtype = torch.bfloat16) -> Runner:
    """`readiness.obstacle` must have found none."""
    settings, config, shard = blueprint.settings, blueprint.config, blueprint.shard
    if settings.speculation == "ngram":
        raise StartupError(
            "--speculation ngram: the cuda back end cannot check guessed tokens; use auto or none"
        )
    heads = Heads.of(blueprint, dtype)
    limit = settings.cuda_graph_max_bs
    limit = min(DEFAULT_GRAPH_MAX_BS if limit is None else limit, settings.max_running_requests)
    sizes = graph_sizes(limit)
    card = torch.cuda.get_device_name(blueprint.device)
    graphs = f"graphs up to {limit}" if sizes else "no graphs"
    name = f"cuda ({card}, FlashInfer {flashinfer.__version__}, {graphs})"
    try:
        max_outputs = settings.max_running_requests + MAX_SCORED_TOKENS
        sharded = blueprint.placement.tp_size > 1
        layers = CudaLayers(blueprint.device, dtype, max_outputs, sharded=sharded)
        forward = blueprint.build(layers, dtype.itemsize)
        exchange = KvExchange(config, shard, dtype.itemsize)
        model = Model(layers, forward, heads, config.num_hidden_layers, blueprint.device, exchange)
        free = _free_at_peak(blueprint, model, sizes)
        _release_memory()
        info = blueprint.size_pool(name, PAGE_SIZE, heads.kv_dtype.itemsize, free)
        runner = CudaRunner(replace(info, speculates=False, has_penalty_windows=False), model)
        runner.capture(sizes, blueprint.report)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"the {card} ran out of memory while starting; lower --max-prefill-length, "
            "--max-running-requests, --cuda-graph-max-bs or --memory-ratio"
        ) from None
    runner.info = blueprint.with_device_bytes(runner.info)
    return runner


def graph_sizes(limit: int) -> list[int]:
    """A batch is padded to the next of these. Padding rows cost little: they attend to one key."""
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, limit, 32)]
    return [*(size for size in sizes if size < limit), limit] if limit else []


def _free_at_peak(blueprint: Blueprint, model: Model, sizes: list[int]) -> int:
    """Rehearse on a pool of one page, with every graph and the largest step that can come.

    It also compiles every Triton kernel, so that no request waits for one.
    """
    _release_memory()
    slots, length = blueprint.settings.max_running_requests, blueprint.max_prefill_length
    info = EngineInfo(
        backend="rehearsal",
        vocab_size=blueprint.config.vocab_size,
        context_length=max(blueprint.max_context, length),
        num_pages=1,
        page_size=PAGE_SIZE,
        num_slots=slots,
        max_prefill_length=length,
    )
    runner = CudaRunner(info, model)
    runner.capture(sizes, lambda _, done, total: blueprint.report("measuring memory", done, total))
    sampling = Sampling(logprobs=1, prompt_logprobs=1)
    saving = StepPlan(page_saves=[0] * PAGES_AT_ONCE)
    largest = StepPlan(
        admissions=[Admission(slot, sampling, [0], 1) for slot in range(slots)],
        page_loads=saving.page_saves,
        loaded=runner.launch(saving).result().saved,
        page_copies=[(0, 0)] * slots,
        decode_slots=list(range(1, slots)),
        decode_positions=[0] * (slots - 1),
        chunks=[Chunk(0, 0, [0] * length, True, [0] * min(length, MAX_SCORED_TOKENS))],
    )
    for plan in (StepPlan(chunks=[Chunk(0, 0, [0], True)]), largest):
        runner.launch(plan).result()
    return blueprint.free_memory()  # torch's allocator still holds all that the peak took


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
