"""FlashInfer's compiled modules in torch, asserting what the real ones take on trust."""

import math
import weakref
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch.nn import functional

from .fake_gpu import NUM_SMS, STREAM

HALVES = (torch.float16, torch.bfloat16)
FP8 = torch.float8_e4m3fn
CAUSAL, HND = 1, 1


def module_named(name):
    if name.startswith("batch_prefill_with_kv_cache"):
        run = STREAM.kernel(partial(_paged_run, name))
        return SimpleNamespace(plan=_plan, paged_run=run, ragged_run=None)
    kernels = {
        "norm": [rmsnorm, fused_add_rmsnorm, gemma_rmsnorm, gemma_fused_add_rmsnorm],
        "silu_and_mul": [silu_and_mul],
        "gelu_tanh_and_mul": [gelu_tanh_and_mul],
    }[name]
    return SimpleNamespace(**{kernel.__name__: STREAM.kernel(kernel) for kernel in kernels})


_last_copies = {}  # by pinned buffer: where on the stream its copy to the device stands
_schedules = {}  # by the device buffer that the copy fills


def _plan(workspace, schedule, pinned, qo_indptr, kv_indptr, kv_lens, max_rows, runs, *rest):
    heads, kv_heads, _, for_graph, dim, _, _, window, _, unsplit = rest[:10]
    assert STREAM.capture is None
    assert qo_indptr.dtype == kv_indptr.dtype == kv_lens.dtype == torch.int32
    assert len(qo_indptr) == len(kv_indptr) == runs + 1
    assert not (for_graph and unsplit), "the graph's spare blocks would run unmasked"
    key = pinned.data_ptr()
    assert _last_copies.get(key, 0) <= STREAM.finished, "an earlier plan is still being copied"
    _last_copies[key] = STREAM.queued = STREAM.queued + 1
    weakref.finalize(pinned.untyped_storage(), _last_copies.pop, key, None)

    tiles, tile = 2 * NUM_SMS // kv_heads, {64: 128, 128: 128, 256: 64, 512: 32}[dim]
    if for_graph:
        tiles = max(tiles, math.ceil(max_rows * heads / kv_heads / tile) + min(runs, 16) - 1)
    assert heads * tiles * tile * (dim + 1) * 4 <= len(workspace)
    # A split schedule holds for these lengths only.
    _schedules[schedule.data_ptr()] = qo_indptr.tolist(), None if unsplit else kv_indptr.tolist()
    return [max_rows, runs, window]


def _paged_run(name, workspace, schedule, launch, q, keys, values, qo_indptr, kv_indptr, *rest):
    indices, last_page_len, out, lse, mask_mode, layout, window = rest[:7]
    cap, scale = [value for value in rest[7:] if isinstance(value, float)][:2]
    assert q.dtype == out.dtype in HALVES
    assert keys.dtype == values.dtype in (q.dtype, FP8)
    assert ("dtype_kv_e4m3" in name) == (keys.dtype == FP8)
    assert f"use_swa_{window >= 0}" in name
    assert f"use_logits_cap_{cap > 0}" in name
    assert f"head_dim_qk_{q.shape[2]}_" in name
    assert keys.shape[3] == values.shape[3] == q.shape[2]
    for cache in (keys, values):  # are read 16 bytes at a time, by strides of 32 bits
        steps = [cache.storage_offset(), *cache.stride()[:3]]
        assert all(step * cache.itemsize % 16 == 0 and step < 2**32 for step in steps)
    assert lse is None or lse.is_contiguous()
    assert {t.dtype for t in (qo_indptr, kv_indptr, indices, last_page_len)} == {torch.int32}
    assert layout == HND
    assert out.is_contiguous()
    assert q.stride(2) == 1
    assert launch == [len(q), len(last_page_len), window]
    planned_rows, planned_pages = _schedules[schedule.data_ptr()]
    assert planned_rows == qo_indptr.tolist(), "the schedule is of another step"
    assert planned_pages in (None, kv_indptr.tolist()), "the schedule is of another step"

    group, page_size = q.shape[1] // keys.shape[1], keys.shape[2]
    runs = zip(pairwise(planned_rows), pairwise(kv_indptr.tolist()), last_page_len, strict=True)
    for (first, last), (first_page, last_page), rest_of_page in runs:
        if first == last:
            continue
        assert 1 <= rest_of_page <= page_size
        pages = indices[first_page:last_page]
        assert pages.min() >= 0
        length = (len(pages) - 1) * page_size + rest_of_page
        k, v = (
            cache[pages]
            .float()
            .transpose(0, 1)
            .flatten(1, 2)[:, :length]
            .repeat_interleave(group, 0)
            for cache in (keys, values)
        )
        scores = q[first:last].transpose(0, 1).float() @ k.mT * scale
        if cap:
            scores = cap * (scores / cap).tanh()
        distance = torch.arange(length - (last - first), length)[:, None] - torch.arange(length)
        if mask_mode == CAUSAL:
            scores.masked_fill_(distance < 0, -torch.inf)
        if window >= 0:
            scores.masked_fill_(distance > window, -torch.inf)
        out[first:last] = (scores.softmax(-1) @ v).transpose(0, 1)
        if lse is not None:
            lse[first:last] = scores.logsumexp(-1).T / math.log(2)


def rmsnorm(out, x, weight, eps, enable_pdl, offset=0):
    assert out.dtype == x.dtype == weight.dtype in HALVES
    assert len(x) > 0
    out.copy_(torch.rms_norm(x.float(), weight.shape, weight.float() + offset, eps))


def fused_add_rmsnorm(x, residual, weight, eps, enable_pdl, offset=0):
    assert x.shape == residual.shape
    assert x.data_ptr() != residual.data_ptr()
    rmsnorm(x, residual.add_(x), weight, eps, enable_pdl, offset)


def gemma_rmsnorm(*arguments):
    rmsnorm(*arguments, offset=1)


def gemma_fused_add_rmsnorm(*arguments):
    fused_add_rmsnorm(*arguments, offset=1)


def silu_and_mul(out, x, enable_pdl):
    _and_mul(functional.silu, out, x)


def gelu_tanh_and_mul(out, x, enable_pdl):
    _and_mul(partial(functional.gelu, approximate="tanh"), out, x)


def _and_mul(function, out, x):
    assert out.dtype == x.dtype in HALVES
    assert x.is_contiguous()
    assert len(x) > 0
    assert out.shape[1] % 8 == 0
    gate, up = x.float().chunk(2, 1)
    out.copy_(function(gate) * up)
