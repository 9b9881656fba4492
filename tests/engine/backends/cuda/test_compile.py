"""Triton's kernels compile for real cards, which its interpreter does not show."""

from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton", reason="the cuda back end's tests need triton")


SHARED_KIB = {80: 163, 89: 99, 90: 227, 120: 99}  # the most that a block can have


@pytest.mark.parametrize(
    ("capability", "rows"),
    [(90, [1]), *(pytest.param(each, [1, 600], marks=pytest.mark.slow) for each in SHARED_KIB)],
    ids=str,
)
def test_the_kernels_compile_within_the_cards_shared_memory(monkeypatch, capability, rows):
    from triton.backends.compiler import GPUTarget

    from stoker.engine.backends.cuda.attention.heads import FP8
    from stoker.engine.backends.cuda.kernels import experts, matvec, rotary
    from stoker.engine.backends.cuda.sampler import DeviceSampler

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    run, early = triton.JITFunction.run, {}

    def only_compile(kernel, *arguments, warmup, **options):
        if "EARLY" in options:
            options.update(EARLY=capability >= 90, launch_pdl=capability >= 90)
        compiled = run(kernel, *arguments, warmup=True, **options)
        assert compiled.metadata.shared <= SHARED_KIB[capability] * 1024, kernel.__name__
        early[kernel.__name__] = "griddepcontrol.wait" in compiled.asm["ptx"]

    monkeypatch.setattr(triton.JITFunction, "run", only_compile)
    x, ints = torch.zeros(1, 4096, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int32)
    spec = rotary.Rotary(torch.ones(64), (torch.ones(128),) * 2, 1e-6, 0.9)
    matvec.matvec(x, x.repeat(32, 1), x[:, :16], "gelu_tanh")
    gate_up, down = x.new_zeros(4, 1536, 4096), x.new_zeros(4, 4096, 768)
    for count, kv_dtype in zip(rows, (FP8, x.dtype), strict=False):  # many rows take wider tiles
        batch, cache = x.repeat(count, 1), x.new_zeros(2, 1, 8, 16, 128, dtype=kv_dtype)
        rotary.rotate_and_store(batch, ints, ints, cache, spec)
        experts.mix(batch, batch[:, :4], gate_up, down, 2, normalize=True)
    DeviceSampler(1, 151936, x.device).draw(x.new_zeros(1, 151936), ints, ints, ints)
    assert early == {
        "_matvec": capability >= 90,
        "_rotate_and_store": capability >= 90,
        "_list_pairs": capability >= 90,
        "_multiply_pairs": capability >= 90,
        "_race_blocks": False,
        "_choose": False,
    }
