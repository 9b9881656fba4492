"""Triton's kernels compile for real cards, which its interpreter does not show."""

from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton", reason="the cuda back end's tests need triton")


@pytest.mark.parametrize("capability", [90, pytest.param(80, marks=pytest.mark.slow)])
def test_the_kernels_compile(monkeypatch, capability):
    from triton.backends.compiler import GPUTarget

    from stoker.engine.backends.cuda.heads import FP8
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
        ptx = run(kernel, *arguments, warmup=True, **options).asm["ptx"]
        early[kernel.__name__] = "griddepcontrol.wait" in ptx

    monkeypatch.setattr(triton.JITFunction, "run", only_compile)
    x, ints = torch.zeros(1, 4096, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int32)
    spec = rotary.Rotary(torch.ones(64), (x[0, :128], x[0, :128]), 1e-6, 0.9)
    matvec.matvec(x, x.repeat(32, 1), x[:, :16], "gelu_tanh")
    rotary.rotate_and_store(x, ints, ints, x.new_zeros(2, 1, 8, 16, 128, dtype=FP8), spec)
    gate_up, down = x.new_zeros(4, 128, 4096), x.new_zeros(4, 4096, 64)
    experts.mix(x, x[:, :4], gate_up, down, 2, normalize=True)
    DeviceSampler(1, 151936, x.device).draw(x.new_zeros(1, 151936), ints, ints, ints)
    assert early == {
        "_matvec": capability >= 90,
        "_rotate_and_store": capability >= 90,
        "_list_pairs": capability >= 90,
        "_multiply_pairs": capability >= 90,
        "_race_blocks": False,
        "_choose": False,
    }
