"""Builds the FlashInfer modules that the back end uses. FlashInfer caches them on disk."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import torch

from ....hardware import host
from ....loading.rank_setup import ReportProgress
from ....models.common.specs import Gate
from ..dtypes import Dtypes
from ..heads import Heads
from ..sizes import FUSED_GATES

PHASE = "building FlashInfer modules"
BYTES_PER_JOB = 2 * 2**30
JOBS_PER_MODULE = 4  # one with many files should not wait its turn behind those with few
USERS_JOBS = os.environ.get("MAX_JOBS", "")


def build_modules(
    kinds: Iterable[tuple[Heads, Dtypes]], gates: Iterable[Gate], report: ReportProgress
) -> None:
    """Builds them now, so that no request waits for one. Call `prepare_toolchain` first."""
    from flashinfer import activation, norm, prefill

    def build_attention(dtypes: Dtypes, width: int, window: bool, cap: bool) -> None:
        types = (*dtypes, dtypes.activations, torch.int32)  # q, KV, output, indices
        features = (0, window, cap, False)  # no rotation or fp16 sums
        prefill.get_batch_prefill_module("fa2", *types, width, width, *features)

    variants = {(d, h.width, bool(h.cache.window), bool(h.score_cap)) for h, d in kinds}
    builders: list[Callable[[], object]] = [
        *(partial(build_attention, *variant) for variant in variants),
        norm.get_norm_module,
        *(partial(activation.get_act_and_mul_module, g) for g in set(gates) & set(FUSED_GATES)),
    ]
    jobs = count_jobs()
    at_once = min(max(jobs // JOBS_PER_MODULE, 1), len(builders))
    os.environ["MAX_JOBS"] = str(jobs // at_once)  # of each module's ninja
    pool = ThreadPoolExecutor(at_once)
    try:
        left, done = set(map(pool.submit, builders)), 0.0
        while left:
            # A module that is linked but not yet loaded is in neither count.
            done = max(done, len(builders) - len(left) + _parts_built())
            report(PHASE, int(100 * min(done, len(builders))), 100 * len(builders))
            ended, left = wait(left, timeout=1)
            for build in ended:
                build.result()
    finally:
        pool.shutdown(cancel_futures=True)


def count_jobs() -> int:
    """Compilers that may run at once."""
    if USERS_JOBS.isdecimal():
        return max(int(USERS_JOBS), 1)
    return max(min(host.usable_cores(), host.free_memory() // BYTES_PER_JOB), 1)


def _parts_built() -> float:
    """The shares of their files that the unfinished modules have compiled, added up."""
    from flashinfer.jit.core import jit_spec_registry

    return sum(
        len(list(spec.get_library_path().parent.glob("*.o"))) / len(spec.sources)
        for spec in jit_spec_registry.get_all_specs().values()
        if not spec.is_compiled
    )
