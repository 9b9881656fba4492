"""A gated delta net on chunks of prompts, in blocks of tokens, so that tensor cores do the work.

For one block, let S be the state before it, f_i the share of S that is left at token i, and b_i
the strength of that token's write. The tokens' writes E then solve a triangular system:

    E = T (V - f K S)      T = (I + A)^-1 diag(b)      A_ij = b_i (k_i . k_j) f_i / f_j for j < i
    O = f Q S + P E                                    P_ij = (q_i . k_j) f_i / f_j for j <= i
    S = f_last S + (K f_last / f)^T E

T and P do not depend on S. So `_prepare_blocks` makes them for all blocks at once, with the
convolution. `_scan_blocks` carries S through a chunk in registers, and `_finish_blocks` norms O.

T is triangular, so its first rows also serve a block that is cut short. For drafts the last two
kernels therefore run twice: for the outputs, and then for the state after the accepted tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..sizes import DELTA_BLOCK
from .activations import activate
from .chunks import ENTRY, Chunks, read_chunk
from .delta import Delta, advance_decodes, gated_norm, gates, unit

SCAN_COLUMNS = 32  # of a state. They are independent, and a prompt must fill the card.


def advance(
    x: Tensor, slots: Tensor, positions: Tensor, chunks: Chunks | None, states: Tensor, layer: Delta
) -> Tensor:
    """The layer on a step's rows: one for each of the decoding `slots`, and then the chunks'."""
    spec = layer.spec
    out = x.new_empty(len(x), spec.num_key_heads * spec.group * spec.value_dim)
    if chunks and chunks.commits is not None:
        out.zero_()  # padding is in no chunk
    if len(slots):
        advance_decodes(x, out, slots, positions, states, layer)
    if chunks:
        _advance_chunks(x, out, chunks, states, layer)
    return out


def _advance_chunks(x: Tensor, out: Tensor, chunks: Chunks, states: Tensor, layer: Delta) -> None:
    spec, sizes = layer.spec, layer.sizes | {"BLOCK": DELTA_BLOCK}
    rows, heads = len(x), spec.num_key_heads
    q, k = x.new_empty(rows, heads, spec.key_dim), x.new_empty(rows, heads, spec.key_dim)
    v = torch.empty_like(out)
    solved, scores = (x.new_empty(rows, heads * spec.group, DELTA_BLOCK) for _ in "TP")
    fadings = x.new_empty((rows, heads * spec.group), dtype=torch.float32)  # log f
    prepared, strides = (q, k, v, solved, scores, fadings), (x.stride(0), states.stride(0))
    by_block = len(chunks.blocks), heads
    _prepare_blocks[by_block](
        x, chunks.blocks, states, *layer[1:4], *prepared, *strides, **sizes, num_warps=8
    )
    columns = min(SCAN_COLUMNS, sizes["VALUES"])
    by_state = len(chunks.whole), heads * spec.group, triton.cdiv(spec.value_dim, columns)
    whole, blocks, commits = chunks

    def go_through(out: Tensor | None, *, with_state: bool) -> None:
        outputs = None if out is None else torch.empty_like(out)
        own = sizes | {"COMMITS": with_state}
        _scan_blocks[by_state](
            whole, states, *prepared, outputs, strides[1], **own | {"VALUES": columns}
        )
        own |= {"EPS": spec.eps, "GATE": spec.gate, "TILED": spec.tiled}
        _finish_blocks[by_block](x, blocks, states, layer.gains, outputs, out, *strides, **own)

    go_through(out, with_state=commits is None)
    if commits is not None:
        commits.append(lambda: go_through(None, with_state=True))


@triton.jit
def _prepare_blocks(
    x,
    blocks,
    states,
    taps,
    rates,
    step_bias,
    queries,
    keys,
    values,
    solved,
    scores,
    fadings,
    row_stride,
    slot_stride,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    OWN: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM  # channels of a key head's convolution
    head, block = tl.program_id(1), blocks + ENTRY * tl.program_id(0)
    slot, first, end, goes_on = read_chunk(block)
    steps = tl.arange(0, BLOCK)
    rows = tl.load(block + 4).to(tl.int64) + steps
    live = rows < end
    recent = states + slot * slot_stride + head * ((TAPS - 1) * OWN + GROUP * KEY_DIM * VALUE_DIM)
    source = x + rows[:, None] * row_stride, row_stride, (rows - first)[:, None], goes_on

    channels = tl.arange(0, KEYS)[None, :]
    at, inside = head * KEY_DIM + channels, live[:, None] & (channels < KEY_DIM)
    cells = rows[:, None] * (HEADS * KEY_DIM) + at
    q = _convolve(source, at, taps, recent + channels, inside, HEADS, OWN, TAPS)
    q = (unit(q, 1) * KEY_DIM**-0.5).to(queries.dtype.element_ty)
    tl.store(queries + cells, q, inside)
    at += HEADS * KEY_DIM
    k = _convolve(source, at, taps, recent + KEY_DIM + channels, inside, HEADS, OWN, TAPS)
    k = unit(k, 1).to(keys.dtype.element_ty)
    tl.store(keys + cells, k, inside)
    q_k, k_k = tl.dot(q, tl.trans(k)), tl.dot(k, tl.trans(k))

    i, j = steps[:, None], steps[None, :]
    columns = tl.arange(0, VALUES)[None, :]
    is_value = live[:, None] & (columns < VALUE_DIM)
    b_a = x + rows * row_stride + HEADS * (OWN + GROUP * VALUE_DIM)
    for member in range(GROUP):
        value_head = head * GROUP + member
        v_at = 2 * HEADS * KEY_DIM + value_head * VALUE_DIM + columns
        own = recent + 2 * KEY_DIM + member * VALUE_DIM + columns
        v = _convolve(source, v_at, taps, own, is_value, HEADS, OWN, TAPS)
        entries = rows * (HEADS * GROUP) + value_head
        tl.store(values + entries[:, None] * VALUE_DIM + columns, v, is_value)

        strength, fading = gates(b_a, rates, step_bias, value_head, live, HEADS * GROUP)
        fading = tl.cumsum(tl.where(live, fading, 0.0))
        tl.store(fadings + entries, fading, live)
        left = tl.exp(tl.where(i >= j, fading[:, None] - fading[None, :], -float("inf")))
        inverse = _invert(tl.where(i > j, strength[:, None] * k_k * left, 0.0), BLOCK)
        tl.store(solved + entries[:, None] * BLOCK + j, inverse * strength[None, :], live[:, None])
        tl.store(scores + entries[:, None] * BLOCK + j, q_k * left, live[:, None])


@triton.jit
def _convolve(
    source, at, taps, recent, live, HEADS: tl.constexpr, OWN: tl.constexpr, TAPS: tl.constexpr
):
    total = tl.zeros(live.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        inputs = _inputs(source, at, recent, live, TAPS - 1 - tap, OWN, TAPS)
        total += inputs * tl.load(taps + tap * (HEADS * OWN) + at, at < HEADS * OWN, 0.0)
    return activate(total, "silu")


@triton.jit
def _inputs(source, at, recent, live, BACK: tl.constexpr, OWN: tl.constexpr, TAPS: tl.constexpr):
    """Columns `at` of x, so many rows back. Before the chunk's first row they are the state's."""
    x, row_stride, offsets, goes_on = source
    own = tl.load(x - BACK * row_stride + at, live & (offsets >= BACK), 0.0).to(tl.float32)
    earlier = recent + (offsets + (TAPS - 1 - BACK)) * OWN
    return own + tl.load(earlier, live & (offsets < BACK) & goes_on, 0.0)


@triton.jit
def _invert(lower, BLOCK: tl.constexpr):
    """(I + lower)^-1, by blocks along the diagonal that double. A power series would cancel."""
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, BLOCK):
        if 1 << level < BLOCK:
            corners = tl.where((i ^ j) >> level == 1, lower, 0.0)
            inverse -= tl.dot(tl.dot(inverse, corners), inverse)
    return inverse


@triton.jit
def _scan_blocks(
    chunks,
    states,
    queries,
    keys,
    values,
    solved,
    scores,
    fadings,
    outputs,
    slot_stride,
    COMMITS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    RECENT: tl.constexpr = (TAPS - 1) * (2 * KEY_DIM + GROUP * VALUE_DIM)
    HALF: tl.constexpr = keys.dtype.element_ty
    slot, first, end, goes_on = read_chunk(chunks + ENTRY * tl.program_id(0))
    value_head = tl.program_id(1)
    head, steps, channels = value_head // GROUP, tl.arange(0, BLOCK), tl.arange(0, KEYS)
    columns = (tl.program_id(2) * VALUES + tl.arange(0, VALUES))[None, :]
    cells = states + slot * slot_stride + (head + 1) * RECENT + value_head * (KEY_DIM * VALUE_DIM)
    cells += channels[:, None] * VALUE_DIM + columns
    inside = (channels[:, None] < KEY_DIM) & (columns < VALUE_DIM) & (first < end)
    memory = tl.load(cells, inside & goes_on, 0.0)

    for start in range(first, end, BLOCK):
        rows = (start + steps).to(tl.int64)[:, None]
        live, entries = rows < end, rows * (HEADS * GROUP) + value_head
        at = (rows * HEADS + head) * KEY_DIM + channels[None, :]
        is_key, is_value = live & (channels[None, :] < KEY_DIM), live & (columns < VALUE_DIM)
        k = tl.load(keys + at, is_key, 0.0)
        v = tl.load(values + entries * VALUE_DIM + columns, is_value, 0.0).to(tl.float32)
        t = tl.load(solved + entries * BLOCK + steps[None, :], live, 0.0)
        last_row = tl.minimum(start + BLOCK, end).to(tl.int64) - 1
        last = tl.load(fadings + last_row * (HEADS * GROUP) + value_head)
        fading = tl.load(fadings + entries, live, 0.0)

        before, left = memory.to(HALF), tl.exp(fading)
        writes = tl.dot(t, (v - left * tl.dot(k, before)).to(HALF))
        if outputs is not None:
            q = tl.load(queries + at, is_key, 0.0)
            p = tl.load(scores + entries * BLOCK + steps[None, :], live, 0.0)
            result = tl.dot(p, writes.to(HALF), left * tl.dot(q, before))
            tl.store(outputs + entries * VALUE_DIM + columns, result, is_value)
        kept = tl.where(live, writes * tl.exp(last - fading), 0.0)
        memory = tl.dot(tl.trans(k), kept.to(HALF), memory * tl.exp(last))
    if COMMITS:
        tl.store(cells, memory, inside)


@triton.jit
def _finish_blocks(
    x,
    blocks,
    states,
    gains,
    outputs,
    out,
    row_stride,
    slot_stride,
    COMMITS: tl.constexpr,
    EPS: tl.constexpr,
    GATE: tl.constexpr,
    TILED: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A chunk's first block also leaves its last inputs in the state, which nobody reads now."""
    OWN: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    head, block = tl.program_id(1), blocks + ENTRY * tl.program_id(0)
    slot, first, end, goes_on = read_chunk(block)
    start = tl.load(block + 4)
    if out is not None:
        rows = (start.to(tl.int64) + tl.arange(0, BLOCK))[:, None]
        columns = tl.arange(0, VALUES)[None, :]
        live, gain = (
            (rows < end) & (columns < VALUE_DIM),
            tl.load(gains + columns, columns < VALUE_DIM),
        )
        for member in range(GROUP):
            at = (head * GROUP + member) * VALUE_DIM + columns
            own = tl.load(outputs + rows * (HEADS * GROUP * VALUE_DIM) + at, live, 0.0).to(
                tl.float32
            )
            z = tl.load(x + rows * row_stride + HEADS * OWN + at, live, 0.0)
            target = (member * HEADS + head) * VALUE_DIM + columns if TILED else at
            result = gated_norm(own, z, gain, 1, VALUE_DIM, EPS, GATE)
            tl.store(out + rows * (HEADS * GROUP * VALUE_DIM) + target, result, live)

    if COMMITS and (start == first) & (first < end):
        ages = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
        channels = tl.arange(0, triton.next_power_of_2(OWN))[None, :]
        k_shift = head * KEY_DIM + tl.where(channels < KEY_DIM, 0, (HEADS - 1) * KEY_DIM)
        v_shift = 2 * (HEADS - 1) * KEY_DIM + head * (GROUP * VALUE_DIM)
        in_x = channels + tl.where(channels < 2 * KEY_DIM, k_shift, v_shift)
        recent = states + slot * slot_stride + channels
        recent += head * ((TAPS - 1) * OWN + GROUP * KEY_DIM * VALUE_DIM)
        beyond, real = end.to(tl.int64) + ages, (ages < TAPS - 1) & (channels < OWN)
        source = x + beyond * row_stride, row_stride, beyond - first, goes_on
        inputs = _inputs(source, in_x, recent, real, TAPS - 1, OWN, TAPS)
        tl.debug_barrier()  # after a short chunk, a thread overwrites what another reads
        tl.store(recent + ages * OWN, inputs, real)
