"""A mixture of experts in launches that depend on the number of rows alone, so graphs hold them.

A pair is a token with one of its chosen experts: number `token * top_k + rank`. Routing lists each
expert's pairs, and a product's program takes a tile of one list, so an expert's weights are read
once a tile rather than once a token. The order within a list is a race, which changes no result.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import early_start, wait_for_inputs

ROUTE_ROWS = 4
LARGEST_LOGIT = tl.constexpr(1e30)


class Tile(NamedTuple):
    pairs: int
    weight_rows: int  # a gated product takes half from the gate and half from up
    depth: int
    warps: int
    stages: int


NARROW = Tile(16, 64, 128, 4, 4)  # bound by reading the weights
WIDE = Tile(128, 128, 64, 8, 3)  # bound by arithmetic
MANY_PAIRS = 32  # for each expert, on average: from here on tiles are wide


class Routes(NamedTuple):
    counts: Tensor  # [experts]
    lists: Tensor  # [experts, tokens]; the first `counts[expert]` of a row are its pairs
    shares: Tensor  # [pairs]: the weight of each in its token's sum


def mix(
    x: Tensor, logits: Tensor, gate_up: Tensor, down: Tensor, top_k: int, *, normalize: bool
) -> Tensor:
    """`gate_up` is [experts, gate | up, hidden] and `down` is [experts, hidden, width]."""
    routes = _route(logits, top_k, normalize=normalize)
    activated = _product(x, gate_up, routes, gated=True)
    return _product(activated, down, routes, gated=False).view(len(x), top_k, -1).sum(1)


def _route(logits: Tensor, top_k: int, *, normalize: bool) -> Routes:
    tokens, experts = logits.shape
    routes = Routes(
        logits.new_zeros(experts, dtype=torch.int32),
        logits.new_empty((experts, tokens), dtype=torch.int32),
        logits.new_empty(tokens * top_k, dtype=torch.float32),
    )
    _list_pairs[(triton.cdiv(tokens, ROUTE_ROWS),)](
        logits,
        *routes,
        tokens,
        NUM_EXPERTS=experts,
        TOP_K=top_k,
        NORMALIZE=normalize,
        ROWS=ROUTE_ROWS,
        EXPERTS=triton.next_power_of_2(experts),
        **early_start(logits.device),
    )
    return routes


def _product(x: Tensor, weights: Tensor, routes: Routes, *, gated: bool) -> Tensor:
    """A row for each pair. The gated product reads a row for each token, the other its result."""
    (experts, tokens), pairs = routes.lists.shape, len(routes.shares)
    tile = WIDE if pairs >= MANY_PAIRS * experts else NARROW
    height, columns = weights.shape[1] // (1 + gated), tile.weight_rows // (1 + gated)
    out = x.new_empty(pairs, height)
    most_tiles = min(pairs, pairs // tile.pairs + experts)
    _multiply_pairs[triton.cdiv(height, columns), most_tiles](
        x,
        weights,
        out,
        *routes,
        tokens,
        NUM_EXPERTS=experts,
        PAIRS_PER_ROW=pairs // len(x),
        HEIGHT=height,
        WIDTH=x.shape[1],
        GATED=gated,
        EXPERTS=triton.next_power_of_2(experts),
        PAIRS=tile.pairs,
        COLUMNS=columns,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **early_start(x.device),
    )
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def _list_pairs(
    logits,
    counts,
    lists,
    shares,
    num_tokens,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
    EARLY: tl.constexpr,
):
    tokens = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    experts = tl.broadcast_to(tl.arange(0, EXPERTS)[None, :], (ROWS, EXPERTS))
    real = experts < NUM_EXPERTS
    wait_for_inputs(EARLY)
    x = tl.load(logits + tokens * NUM_EXPERTS + experts, real & (tokens < num_tokens), 0.0)
    x = x.to(tl.float32)
    # A token whose logits are not finite must still choose distinct experts that exist.
    left = tl.where(real, tl.where(tl.abs(x) < LARGEST_LOGIT, x, 0.0), -float("inf"))
    odds = tl.exp(left - tl.max(left, 1, keep_dims=True))
    ranks = tl.full((ROWS, EXPERTS), -1, tl.int32)
    for rank in tl.static_range(TOP_K):
        best = experts == tl.argmax(left, 1, keep_dims=True)
        ranks, left = tl.where(best, rank, ranks), tl.where(best, -float("inf"), left)
    if NORMALIZE:
        odds = tl.where(ranks >= 0, odds, 0.0)
    chosen, pairs = (ranks >= 0) & (tokens < num_tokens), tokens * TOP_K + ranks
    tl.store(shares + pairs, odds / tl.sum(odds, 1, keep_dims=True), chosen)
    places = tl.atomic_add(counts + experts, 1, chosen, sem="relaxed")
    tl.store(lists + experts * num_tokens + places, pairs, chosen)


@triton.jit(do_not_specialize=["num_tokens"])
def _multiply_pairs(
    x,
    weights,
    out,
    counts,
    lists,
    shares,
    num_tokens,
    NUM_EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    EXPERTS: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Tiles are numbered through all the lists. The grid has room for the most there can be."""
    tile, experts = tl.program_id(1), tl.arange(0, EXPERTS)
    wait_for_inputs(EARLY)
    tiles = (tl.load(counts + experts, experts < NUM_EXPERTS, 0) + PAIRS - 1) // PAIRS
    if tile >= tl.sum(tiles):
        return
    earlier = tl.cumsum(tiles) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    places = (tile - tl.sum(tl.where(earlier, tiles, 0))) * PAIRS + tl.arange(0, PAIRS)
    live = places < tl.load(counts + expert)
    pairs = tl.load(lists + expert * num_tokens + places, live, 0).to(tl.int64)

    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    steps = tl.arange(0, DEPTH)
    x += (pairs // PAIRS_PER_ROW)[:, None] * WIDTH + steps[None, :]
    weights += expert.to(tl.int64) * ((1 + GATED) * HEIGHT * WIDTH)
    weights += (columns % HEIGHT)[None, :] * WIDTH + steps[:, None]
    sums = tl.zeros((PAIRS, COLUMNS), tl.float32)
    up_sums = tl.zeros((PAIRS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        inside = steps < WIDTH - start
        values = tl.load(x + start, live[:, None] & inside[None, :], 0.0)
        sums = tl.dot(values, tl.load(weights + start, inside[:, None], 0.0), sums)
        if GATED:
            ups = tl.load(weights + HEIGHT * WIDTH + start, inside[:, None], 0.0)
            up_sums = tl.dot(values, ups, up_sums)
    if GATED:
        sums *= tl.sigmoid(sums) * up_sums
    else:
        sums *= tl.load(shares + pairs)[:, None]
    cells = pairs[:, None] * HEIGHT + columns[None, :]
    tl.store(out + cells, sums, live[:, None] & (columns < HEIGHT)[None, :])
