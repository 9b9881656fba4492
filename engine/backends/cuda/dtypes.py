"""The types that the back end computes and stores in."""

from typing import NamedTuple

import torch

from ...loading.rank_setup import RankSetup

FP8 = torch.float8_e4m3fn


class Dtypes(NamedTuple):
    activations: torch.dtype  # also of the weights, and of KV outside the pool
    kv: torch.dtype

    @staticmethod
    def of(setup: RankSetup, activations: torch.dtype) -> "Dtypes":
        return Dtypes(activations, FP8 if setup.settings.kv_cache_dtype == "fp8" else activations)
