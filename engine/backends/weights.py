"""Loads a rank's weights into a back end, once the memory plan says that they fit."""

import logging
from collections.abc import Callable
from dataclasses import replace

from ...ipc.memory import size
from ..blueprint import Blueprint
from ..memory import MemoryPlan, NeedsOf
from ..models.families import ARCHITECTURES
from ..models.layers import Layers, X
from ..weights.builder import Builder
from ..weights.footprint import CPU_KINDS

log = logging.getLogger(__name__)


def load_weights(
    blueprint: Blueprint, layers: Layers[X], needs_of: NeedsOf
) -> tuple[Callable[[], X], MemoryPlan]:
    """Returns the forward pass too."""
    checkpoint = blueprint.open_checkpoint()
    plan = MemoryPlan.of(blueprint, needs_of, checkpoint.quantized, blueprint.free_memory())
    plan = replace(plan, max_prefill_length=blueprint.least_of_ranks(plan.max_prefill_length))
    if plan.weight_bytes > plan.free_bytes or not plan.has_neighbours:  # else once it is measured
        plan.check()
    if plan.expanded_formats and blueprint.placement.rank == 0:
        log.warning(
            "WARNING: dequantising the %s weights, so that the model takes %s: "
            "only the cpu back end keeps weights quantised, and only %s",
            plan.expanded_formats,
            size(plan.weight_bytes),
            ", ".join(sorted(CPU_KINDS)),
        )
    builder = Builder(blueprint.config, checkpoint, layers, blueprint.shard, blueprint.report)
    return ARCHITECTURES[blueprint.config.model_type](builder), plan
