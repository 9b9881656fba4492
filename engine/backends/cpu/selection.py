"""Picks the fastest instruction set whose kernels agree with the portable ones."""

import logging
import os

import numpy as np
from numpy.typing import NDArray

from ....ipc.errors import StartupError
from ...loading.builder import build_model
from ...loading.checkpoints.random_weights import RandomWeights
from ...models.common.rope import Rope
from ...models.llama import LlamaConfig
from ._native import PAGE_SIZE, Program, instruction_sets
from .layers import RecordingLayers

log = logging.getLogger(__name__)

OVERRIDE = "STOKER_CPU_KERNELS"
TOLERANCE = 0.06  # of the largest logit: several times the rounding, far below any real fault
TRIAL_TOKENS = 139  # more than a block of keys, and no whole number of any tile
TRIAL = LlamaConfig(
    model_type="llama",
    vocab_size=150,
    hidden_size=96,
    intermediate_size=544,
    num_hidden_layers=1,
    num_attention_heads=3,
    num_key_value_heads=1,
    head_dim=64,
    rope=Rope(rope_type="default", rope_theta=1e4),
)


def choose_instruction_set() -> str:
    available = instruction_sets()
    forced = os.environ.get(OVERRIDE)
    if forced and forced not in available:
        raise StartupError(f"{OVERRIDE} is {forced!r}, but this CPU runs {', '.join(available)}")
    expected = trial_logits("portable")
    for name in [forced] if forced else available[: available.index("portable")]:
        error = np.abs(trial_logits(name) - expected).max() / np.abs(expected).max()
        if error < TOLERANCE:
            return name
        problem = f"the {name} kernels differ from the portable ones by {error:.0%} on this CPU"
        if forced:
            raise StartupError(problem)
        log.warning("WARNING: %s, so slower ones will run", problem)
    return "portable"


def trial_logits(instruction_set: str) -> NDArray[np.float32]:
    """A small random model's logits at every position of a short prompt, in 16 bits and in 8."""
    return np.stack([_logits(instruction_set, in_bytes) for in_bytes in (False, True)])


def _logits(instruction_set: str, in_bytes: bool) -> NDArray[np.float32]:
    program = Program(instruction_set, 1, in_bytes)
    program.storage.add_cache(0, TRIAL.num_key_value_heads, TRIAL.head_dim)
    recorder = RecordingLayers(program, quantize=in_bytes)
    logits = build_model(TRIAL, RandomWeights(), recorder)()
    pages = np.arange(-(-TRIAL_TOKENS // PAGE_SIZE), dtype=np.int32)
    program.storage.allocate(len(pages), 1)
    rows = np.arange(TRIAL_TOKENS, dtype=np.int32)
    program.run(rows, rows, np.zeros_like(rows), [pages[None]], rows, 0)
    return logits.rows.padded()[:, : logits.width].copy()
