"""Draws a token for each row of logits without sorting them.

Every token has a fixed waiting time (see `sampling/noise.py`), so a draw is a race. The first
kernel runs it in blocks, in one pass over the logits; the second picks the winner among the
blocks. A winner that the filters keep would also have won among the kept tokens alone, so only
a rejected one costs another race, among the likelier tokens.

A draft's rows all draw at once, each with the penalties of the draft tokens before it. A third
kernel then follows each sequence for as long as its draws equal its draft.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ....sampling import state
from ....step import NO_TOKEN
from .chunks import END, ENTRY, read_chunk

# How one slot samples. The kernels address a field by its index, so each is 32 bits wide.
RULES = np.dtype(
    [
        ("key_low", "u4"),
        ("key_high", "u4"),
        ("temperature", "f4"),
        ("filtered", "i4"),  # whether any of the next three is on
        ("top_k", "i4"),
        ("top_p", "f4"),
        ("log_min_p", "f4"),
        ("adjusted", "i4"),  # whether any of the rest is on, and `history` and `bias` are valid
        ("repetition_penalty", "f4"),
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("first_stop_position", "i4"),
    ]
)
FIELDS = tl.constexpr(RULES.itemsize // 4)
KEY_LOW, KEY_HIGH, TEMPERATURE, FILTERED, TOP_K, TOP_P, LOG_MIN_P = map(tl.constexpr, range(7))
ADJUSTED, REPETITION, PRESENCE, FREQUENCY, FIRST_STOP_POSITION = map(tl.constexpr, range(7, 12))

# An entry of `history` is how often the output holds a token, below these two flags.
IN_PROMPT = tl.constexpr(1 << 29)
IS_STOP = tl.constexpr(1 << 30)

RACE_BLOCK = 2048
SCAN_BLOCK = 8192
INFINITY = tl.constexpr(float("inf"))
LARGEST_LOGIT = tl.constexpr(state.LARGEST_LOGIT)
NOT_FINITE = tl.constexpr(NO_TOKEN)
LOWEST, HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


class Drafts(NamedTuple):
    """A step in which a sequence's rows are its last token and then its draft."""

    fed: Tensor  # [rows]: the tokens
    depths: Tensor  # [rows]: 0 in a sequence's first
    sequences: Tensor  # entries as in `Chunks`. `draw` moves each end behind the last accepted row.


def draw(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    rules: Tensor,
    history: Tensor,
    bias: Tensor,
    last_tokens: Tensor,
    out: Tensor,
    drafts: Drafts | None = None,
) -> None:
    """Fill `out` with each row's token, and note it in its slot's `last_tokens` and `history`.

    `positions` are where the tokens will stand. `logits` are left as they are. A token that
    follows a wrong draft token is not noted.
    """
    rows, vocab_size = logits.shape
    blocks = triton.cdiv(vocab_size, RACE_BLOCK)
    adjusted = logits.new_empty((rows, vocab_size), dtype=torch.float32)  # of the filtered rows
    partials = logits.new_empty((rows, blocks, 4), dtype=torch.float32)
    common = (slots, positions, rules, history, adjusted, partials)
    fed, depths = drafts[:2] if drafts else (None, None)
    _race_blocks[blocks, rows](
        *common, logits, bias, fed, depths, logits.stride(0), vocab_size, RACE_BLOCK
    )
    _choose[(rows,)](
        *common,
        None if drafts else last_tokens,
        out,
        VOCAB=vocab_size,
        BLOCK=min(SCAN_BLOCK, triton.next_power_of_2(vocab_size)),
        NUM_PARTIALS=blocks,
        PARTIALS=triton.next_power_of_2(blocks),
        num_warps=16,
    )
    if drafts:
        _accept[(len(drafts.sequences),)](
            drafts.sequences, fed, out, rules, history, last_tokens, vocab_size, num_warps=1
        )


@triton.jit
def _race_blocks(
    slots,
    positions,
    rules,
    history,
    adjusted,
    partials,
    logits,
    bias,
    fed,
    depths,
    stride,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Writes one block's result: (greatest logit, best score, the token with that score)."""
    block, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row)
    rules += slot * FIELDS
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < VOCAB
    x = tl.load(logits + row * stride + tokens, inside, 0.0).to(tl.float32)
    if tl.load(rules + ADJUSTED) != 0:
        past = tl.load(history + slot * VOCAB + tokens, inside, 0)
        if depths is not None:
            for back in range(tl.load(depths + row)):
                past += (tokens == tl.load(fed + row - back)).to(tl.int32)
        x = _adjust(x, past, tl.load(bias + slot * VOCAB + tokens, inside, 0.0), rules, position)
    x = tl.where(inside, tl.where(x == x, x, INFINITY), -INFINITY)
    if tl.load(rules + FILTERED) != 0:
        tl.store(adjusted + row * VOCAB + tokens, x, inside)
    scores = _scores(x, tokens, rules, position)
    best = tl.max(scores)
    partial = partials + (row * tl.num_programs(0) + block) * 4
    tl.store(partial, tl.max(x))
    tl.store(partial + 1, best)
    tl.store(partial + 2, tl.min(tl.where(scores == best, tokens, VOCAB)).to(tl.float32))


@triton.jit
def _choose(
    slots,
    positions,
    rules,
    history,
    adjusted,
    partials,
    last_tokens,
    out,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    NUM_PARTIALS: tl.constexpr,
    PARTIALS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row)
    rules += slot * FIELDS
    partial = partials + (row * NUM_PARTIALS + tl.arange(0, PARTIALS)) * 4
    real = tl.arange(0, PARTIALS) < NUM_PARTIALS
    tops, scores = tl.load(partial, real, -INFINITY), tl.load(partial + 1, real, -INFINITY)
    winners = tl.load(partial + 2, real, 0.0).to(tl.int32)
    token = tl.min(tl.where(real & (scores == tl.max(scores)), winners, VOCAB))
    if tl.abs(tl.max(tops)) < INFINITY:
        if tl.load(rules + FILTERED) != 0:
            token = _filter(adjusted + row * VOCAB, token, tops, rules, position, VOCAB, BLOCK)
        if last_tokens is not None:
            _note(token, slot, rules, history, last_tokens, VOCAB)
        tl.store(out + row, token)
    else:
        tl.store(out + row, NOT_FINITE)


@triton.jit
def _accept(sequences, fed, drawn, rules, history, last_tokens, VOCAB: tl.constexpr):
    entry = sequences + ENTRY * tl.program_id(0)
    slot, row, end, _ = read_chunk(entry)
    is_right = row < end
    while is_right:
        token = tl.load(drawn + row)
        if token != NOT_FINITE:
            _note(token, slot, rules + slot * FIELDS, history, last_tokens, VOCAB)
        row += 1
        is_right = (row < end) & (tl.load(fed + row, row < end, 0) == token)
    tl.debug_barrier()  # a thread overwrites what another reads
    tl.store(entry + END, row)


@triton.jit
def _note(token, slot, rules, history, last_tokens, VOCAB: tl.constexpr):
    tl.store(last_tokens + slot, token)
    if tl.load(rules + ADJUSTED) != 0:
        tl.atomic_add(history + slot * VOCAB + token, 1)


@triton.jit
def _adjust(x, past, bias, rules, position):
    count = past & (IN_PROMPT - 1)
    penalty = _real(rules + REPETITION)
    if penalty != 1:
        penalised = tl.where(x > 0, x / penalty, x * penalty)
        penalised = tl.minimum(tl.maximum(penalised, -LARGEST_LOGIT), LARGEST_LOGIT)
        x = tl.where(((past & (IS_STOP - 1)) != 0) & (x == x), penalised, x)
    x -= tl.where(count > 0, _real(rules + PRESENCE) + _real(rules + FREQUENCY) * count, 0.0)
    x += bias
    if position < tl.load(rules + FIRST_STOP_POSITION):
        x = tl.where((past & IS_STOP) != 0, -INFINITY, x)
    return x


@triton.jit
def _scores(x, tokens, rules, position):
    """Ordered as probability / waiting time is. At temperature 0 they are the logits."""
    low = _mix32((position ^ tl.load(rules + KEY_LOW)).to(tl.uint32))
    high = _mix32(low ^ tl.load(rules + KEY_HIGH).to(tl.uint32))
    bits = _mix32(_mix32(tokens.to(tl.uint32) ^ low) + high)
    u = (bits.to(tl.float32) + 0.5) * 2.0**-32
    rest = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    # Short waits win races, and there 1 - u has lost its digits: use the series of -log(1 - u).
    wait = tl.where(u < 0.03, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(rest))
    temperature = _real(rules + TEMPERATURE)
    return x * (1 / tl.maximum(temperature, 1.0)) - tl.minimum(temperature, 1.0) * tl.log(wait)


@triton.jit
def _filter(x, token, tops, rules, position, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The winner among the tokens that top-k, top-p and min-p keep."""
    top, temperature = tl.max(tops), _real(rules + TEMPERATURE)
    top_k, top_p = tl.load(rules + TOP_K), _real(rules + TOP_P)
    kth = tl.full((), -INFINITY, tl.float32)
    if top_k > 0:
        kth = _kth_largest(x, top_k, tops, VOCAB, BLOCK)
    floor = tl.maximum(kth, top + temperature * _real(rules + LOG_MIN_P))
    rejected = tl.full((), -INFINITY, tl.float32)  # this logit and all below it are out
    settled = tl.full((), False, tl.int1)
    while not settled:
        logit = tl.load(x + token)
        if (logit < floor) | (logit <= rejected):
            token = _race_above(x, floor, rejected, rules, position, VOCAB, BLOCK)
            logit = tl.load(x + token)
        settled = (top_p >= 1) | (logit == top)
        if not settled:
            settled = _mass_above(x, logit, kth, top, temperature, VOCAB, BLOCK) < top_p
        rejected = logit
    return token


@triton.jit
def _race_above(x, floor, rejected, rules, position, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    best = tl.full((BLOCK,), -INFINITY, tl.float32)
    winners = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        logits = tl.load(x + tokens, tokens < VOCAB, -INFINITY)
        scores = _scores(logits, tokens, rules, position)
        ahead = (logits >= floor) & (logits > rejected) & (scores > best)
        best, winners = tl.where(ahead, scores, best), tl.where(ahead, tokens, winners)
    return tl.min(tl.where(best == tl.max(best), winners, VOCAB))


@triton.jit
def _mass_above(x, logit, kth, top, temperature, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The share of the tokens likelier than `logit` in the probability that top-k keeps."""
    above, total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        logits = tl.load(x + tokens, tokens < VOCAB, -INFINITY)
        weights = tl.exp((logits - top) * (1 / temperature))
        above += tl.where(logits > logit, weights, 0.0)
        total += tl.where(logits >= kth, weights, 0.0)
    return tl.sum(above) / tl.sum(total)


@triton.jit
def _kth_largest(x, k, tops, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Bisects between bounds that snap to logits of the row, so a few passes are enough."""
    # k blocks hold a logit at least as great as the kth greatest of their tops.
    ranks = tl.sum((tops[None, :] >= tops[:, None]).to(tl.int32), 1)
    low = _ordinal(tl.max(tl.where(ranks >= k, tops, -INFINITY)))
    high = _ordinal(tl.max(tops))
    while low < high:
        pivot = ((low.to(tl.int64) + high + 1) >> 1).to(tl.int32)
        counts = tl.zeros((BLOCK,), tl.int32)
        over, under = tl.full((BLOCK,), HIGHEST, tl.int32), tl.full((BLOCK,), LOWEST, tl.int32)
        for start in range(0, VOCAB, BLOCK):
            tokens = start + tl.arange(0, BLOCK)
            ordinals = _ordinal(tl.load(x + tokens, tokens < VOCAB, -INFINITY))
            counts += (ordinals >= pivot).to(tl.int32)
            over = tl.where(ordinals >= pivot, tl.minimum(over, ordinals), over)
            under = tl.where(ordinals < pivot, tl.maximum(under, ordinals), under)
        count = tl.sum(counts)
        low = tl.where(count >= k, tl.min(over), low)
        high = tl.where(count < k, tl.max(under), tl.where(count == k, low, high))
    return (low ^ ((low >> 31) & HIGHEST)).to(tl.float32, bitcast=True)


@triton.jit
def _ordinal(x):
    """An integer that sorts as the float does."""
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & HIGHEST)


@triton.jit
def _mix32(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _real(field):
    return tl.load(field).to(tl.float32, bitcast=True)
