import numpy as np
import pytest

from stoker.engine.step import Admission, Chunk, PageUpdate, StepPlan
from stoker.ipc.sampling import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import load

TOKENS = list(range(100, 170))
KEPT = 51


@pytest.fixture(params=[64, 20])
def folder(tmp_path, request):
    return write_checkpoint(tmp_path, head_dim=request.param)


def run(runner, **fields):
    return runner.launch(StepPlan(**fields)).result()


def compute(runner, pages, start):
    admission = Admission(0, Sampling(logprobs=5), TOKENS, len(TOKENS))
    chunk = Chunk(0, start, TOKENS[start:], True)
    return run(
        runner, admissions=[admission], page_updates=[PageUpdate(0, 0, pages)], chunks=[chunk]
    )


def saved_kv(runner, pages):
    saved = run(runner, page_saves=pages).saved
    tokens = len(pages) * runner.info.page_size
    return np.frombuffer(saved, runner.info.kv_dtype).reshape(tokens, 2, 2, 3, -1)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_saved_pages_carry_on_in_another_pool(folder, backend):
    first, second = load(folder, backend), load(folder, backend)
    expected = compute(first, [3, 1, 4, 0, 2], 0).logprobs[0]
    kv = saved_kv(first, [3, 1, 4, 0, 2]).copy()
    kv[KEPT:] = 0
    run(second, page_loads=[9, 5, 7, 6, 8], loaded=kv.tobytes())
    resumed = compute(second, [9, 5, 7, 6, 8], KEPT).logprobs[0]
    assert resumed.top_tokens == expected.top_tokens
    exact = 0 if backend == "cpu" else 1e-4
    assert resumed.top_logprobs == pytest.approx(expected.top_logprobs, rel=0, abs=exact)


def test_the_layout_is_the_same_on_every_back_end(folder):
    layouts = []
    for backend in ("cpu", "reference"):
        runner = load(folder, backend)
        compute(runner, [0, 1, 2, 3, 4], 0)
        layouts.append(saved_kv(runner, [0, 1, 2, 3, 4])[: len(TOKENS)].astype(np.float32))
    assert np.abs(layouts[0] - layouts[1]).max() < 0.02 * np.abs(layouts[1]).max()
