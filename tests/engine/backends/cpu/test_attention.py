"""The attention kernels alone, against numpy in float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from stoker.engine.backends.cpu._native import PAGE_SIZE, AttentionLayer, Program

LENGTH = 650  # more than a partition
NO_WINDOW = LENGTH
ROWS = np.r_[0:3, 126:131, 510:515, 600:LENGTH]  # at the edges of blocks and partitions


def attend(instruction_set, q, k, v, of_bytes=False, window=NO_WINDOW):
    """One head without rotation, for the queries of `ROWS`."""
    dim, pages = q.shape[1], np.arange(-(-LENGTH // PAGE_SIZE), dtype=np.int32)
    program, layer = Program(instruction_set, 2, of_bytes), AttentionLayer(1, 1.0)
    layer.window = window
    rotary, qkv, out = program.rows(0), program.rows(3 * dim), program.rows(dim)
    program.storage.add_cache(0, 1, dim)
    program.rotary([], 1.0, rotary)
    program.attend(0, layer, rotary, qkv, out)
    program.storage.allocate(len(pages), 1)
    kv = np.zeros((len(pages) * PAGE_SIZE, 2, dim), bfloat16)
    kv[:LENGTH, 0], kv[:LENGTH, 1] = k, v
    results = []
    for rows in np.split(ROWS.astype(np.int32), [3, 8, 13]):
        qkv.resize(len(rows))
        qkv.padded()[:, : 3 * dim] = np.hstack([q, k, v])[rows]
        program.storage.load(0, pages[:, None].tolist(), kv.view(np.int16))
        program.storage.pages()[: max(rows[0] - window + 1, 0) // PAGE_SIZE] = -1  # NaN
        program.run(rows, rows, np.zeros_like(rows), [pages[None]], rows[:0], 0)
        results.append(out.padded()[:, :dim].copy())
    return np.vstack(results)


def exactly(q, k, v, window=NO_WINDOW):
    distance = ROWS[:, None] - np.arange(LENGTH)
    scores = np.where((distance >= 0) & (distance < window), q[ROWS] @ k.T, -np.inf)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights @ v / weights.sum(axis=1, keepdims=True)


def random_heads(dim):
    q, k, v = np.random.default_rng(0).normal(size=(3, LENGTH, dim)).astype(bfloat16).astype(float)
    return q / 8, k, v


def worst_error(actual, expected):
    return (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.parametrize(("of_bytes", "limit"), [(False, 0.01), (True, 0.05)])
@pytest.mark.parametrize(("dim", "window"), [(40, NO_WINDOW), (96, 70), (256, NO_WINDOW)])
def test_any_size_of_head_is_right(instruction_set, dim, window, of_bytes, limit):
    heads = random_heads(dim)
    actual = attend(instruction_set, *heads, of_bytes, window)
    assert worst_error(actual, exactly(*heads, window)) < limit


@pytest.mark.parametrize("of_bytes", [False, True])
@pytest.mark.parametrize(("start", "step"), [(0, 8), (0, 512), (0, -512), (-65536, 512)])
def test_scores_may_climb_or_fall_by_any_amount(instruction_set, of_bytes, start, step):
    """Within a block they are equal, so that rounding cannot decide between them."""
    q, k, v = random_heads(32)
    q[:], k[:] = np.eye(32)[0], 0
    k[:, 0] = start + step * (np.arange(LENGTH) // 128)
    assert worst_error(attend(instruction_set, q, k, v, of_bytes), exactly(q, k, v)) < 0.02


@pytest.mark.parametrize("of_bytes", [False, True])
@pytest.mark.parametrize("peak", [6.25, 7, 9])
def test_the_small_weights_beside_a_peak_all_count(instruction_set, of_bytes, peak):
    q, k, v = np.zeros((3, LENGTH, 32))
    q[:, 0], k[::128, 0], v[:] = 1, peak, 1
    assert np.abs(attend(instruction_set, q, k, v, of_bytes) - 1).max() < 0.005


@pytest.mark.parametrize("of_bytes", [False, True])
@pytest.mark.parametrize("spoilt", range(3), ids=["query", "key", "value"])
def test_a_nan_is_never_rounded_away(instruction_set, of_bytes, spoilt):
    heads = random_heads(64)
    heads[spoilt][-1, 5] = np.nan
    assert np.isnan(attend(instruction_set, *heads, of_bytes)[-1]).any()
