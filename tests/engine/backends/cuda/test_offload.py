"""Weights in host memory, on the fake GPU."""

import pytest
import torch

CPU = torch.device("cpu")


@pytest.mark.parametrize("cache_size", [0, 1, 3, 7, 12])
def test_the_device_decides_as_the_plain_policy_does(load, cache_size):
    from stoker.engine.backends.cuda.startup.checks.expert_cache import expert_cache_error

    assert expert_cache_error(CPU, 6, cache_size, num_steps=12) == 0
