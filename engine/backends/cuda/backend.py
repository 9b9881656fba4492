"""Loads a model onto the GPU, rehearses its largest step, and sizes the KV pool."""

import gc
import logging

import flashinfer
import torch
from msgspec.structs import replace

from ....ipc.errors import StartupError
from ....ipc.sampling import Sampling
from ....ipc.sequences import EngineInfo
from ...blueprint import Blueprint
from ...memory import MemoryPlan
from ...step import MAX_SCORED_TOKENS, Admission, Chunk, Runner, StepPlan, is_out_of_memory
from ..kv_exchange import KvExchange
from ..weights import load_weights
from .heads import Heads
from .layers import CudaLayers
from .runner import CudaRunner, Model
from .sizes import PAGE_SIZE, PAGES_AT_ONCE, graph_sizes, needs

GRAPH_TOLERANCE = 0.03  # the kernels are the same, but cuBLAS may sum in another order

log = logging.getLogger(__name__)


def load(blueprint: Blueprint, dtype: torch.dtype = torch.bfloat16) -> Runner:
    """`readiness.obstacle` must have found none."""
    card = torch.cuda.get_device_name(blueprint.device)
    try:
        model, plan = _load_model(blueprint, dtype)
        info = _rehearsed(plan, model).info(backend="")
        _release_memory()
        runner = CudaRunner(replace(info, speculates=False, has_penalty_windows=False), model)
        slowdown = _capture_and_check(runner, blueprint)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise StartupError(
            f"the {card} ran out of memory while starting; lower --max-prefill-length, "
            "--max-running-requests, --cuda-graph-max-bs or --memory-ratio"
        ) from None
    graphs = "no graphs" if slowdown else f"graphs up to {graph_sizes(blueprint)[-1]}"
    name = f"cuda ({card}, FlashInfer {flashinfer.__version__}, {graphs})"
    runner.info = blueprint.with_device_bytes(replace(runner.info, backend=name, slowdown=slowdown))
    return runner


def _load_model(blueprint: Blueprint, dtype: torch.dtype) -> tuple[Model, MemoryPlan]:
    config, device, heads = blueprint.config, blueprint.device, Heads.of(blueprint, dtype)
    max_outputs = blueprint.settings.max_running_requests + MAX_SCORED_TOKENS
    layers = CudaLayers(device, dtype, max_outputs, sharded=blueprint.placement.tp_size > 1)
    forward, plan = load_weights(blueprint, layers, needs)
    exchange = KvExchange(config, blueprint.shard, dtype.itemsize)
    return Model(layers, forward, heads, config.num_hidden_layers, device, exchange), plan


def _rehearsed(plan: MemoryPlan, model: Model) -> MemoryPlan:
    """The plan, corrected by a measurement. Steps are halved for as long as they do not fit."""
    is_alone = plan.blueprint.placement.tp_size == 1  # the others would wait in a collective
    while shorter := is_alone and plan.with_shorter_prefill():
        try:
            if not (measured := plan.measured(_free_at_peak(plan, model))).shortfall():
                return measured
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        log.warning("steps of %d prompt tokens do not fit; trying half", plan.max_prefill_length)
        plan = shorter
    return plan.measured(_free_at_peak(plan, model))


def _free_at_peak(plan: MemoryPlan, model: Model) -> int:
    """Rehearse on a pool of one page, with every graph and the largest step that can come.

    It also compiles every Triton kernel, so that no request waits for one.
    """
    _release_memory()
    blueprint, length = plan.blueprint, plan.max_prefill_length
    slots = blueprint.settings.max_running_requests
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
    runner.capture(
        graph_sizes(blueprint), lambda _, *progress: blueprint.report("measuring memory", *progress)
    )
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
    for step in (StepPlan(chunks=[Chunk(0, 0, [0], True)]), largest):
        runner.launch(step).result()
    return blueprint.free_memory()  # torch's allocator still holds all that the peak took


def _capture_and_check(runner: CudaRunner, blueprint: Blueprint) -> str:
    """Returns why the runner is left without graphs, if it is."""
    slower = "steps are slower without CUDA graphs"
    if not (sizes := graph_sizes(blueprint)):
        return f"{slower}; leave out --cuda-graph-max-bs 0"
    runner.capture(sizes, blueprint.report)
    if blueprint.least_of_ranks(int(runner.graph_error() <= GRAPH_TOLERANCE)):
        return ""
    runner.drop_graphs()
    return (
        f"{slower}, which are off because a replay differed from the same step without a graph; "
        "install the versions in requirements.lock"
    )


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
