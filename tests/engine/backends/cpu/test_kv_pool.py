"""KV that the pool holds as integers."""

import random

import numpy as np
import pytest
from ml_dtypes import bfloat16

from stoker.engine.backends.cpu._native import PAGE_SIZE, Program
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import load, score


@pytest.mark.parametrize(("of_bytes", "error"), [(False, 2**-14), (True, 1 / 127)])
def test_what_is_saved_loads_again_exactly(instruction_set, of_bytes, error):
    rng = np.random.default_rng(0)
    shape = (PAGE_SIZE, 3, 2, 4, 40)
    kv = rng.standard_cauchy(shape) * 10.0 ** rng.integers(-20, 20, (*shape[:-1], 1))
    kv[0] = 0
    kv = kv.astype(bfloat16)
    storage = Program(instruction_set, 2, of_bytes).storage
    for _ in range(3):
        storage.add_cache(0, 4, 40)
    storage.allocate(2, 1)

    def through(page, bits):
        storage.load(0, [[page]], bits)
        return storage.save(0, [[page]]).reshape(shape).copy()

    saved = through(0, kv.view(np.int16))
    assert np.array_equal(through(1, saved), saved)
    kv, saved = kv.astype(float), saved.view(bfloat16).astype(float)
    assert (np.abs(saved - kv) <= error * np.abs(kv).max(axis=-1, keepdims=True)).all()


def test_int8_holds_nearly_twice_the_tokens_and_moves_logprobs_little(tmp_path):
    write_checkpoint(tmp_path)
    wide, narrow = (load(tmp_path, kv_cache_dtype=dtype) for dtype in ("auto", "int8"))
    tokens = random.Random(0).choices(range(515), k=200)
    assert 1e-4 < np.abs(np.subtract(score(narrow, tokens), score(wide, tokens))).mean() < 0.04
    assert narrow.info.memory.pool_bytes / wide.info.memory.pool_bytes == pytest.approx(
        0.51, abs=0.02
    )
