import pytest

from stoker.engine.backends.cpu._native import instruction_sets

SETS = instruction_sets()
SPARE = [f"{name}-stand-in" for name in SETS]


@pytest.fixture(params=[name for name in SETS if name not in SPARE])
def instruction_set(request, monkeypatch):
    """Every set that this CPU runs, and a stand-in for each that it does not."""
    monkeypatch.setenv("STOKER_CPU_KERNELS", request.param)
    return request.param
