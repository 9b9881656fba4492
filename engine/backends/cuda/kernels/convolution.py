"""A causal, dilated convolution of each channel on its own, whose state is its last inputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .chunks import ENTRY, Chunks, read_chunk

CHUNK_ROWS, COLUMNS = 32, 128


def convolve(
    x: Tensor,
    slots: Tensor,
    positions: Tensor,
    chunks: Chunks | None,
    states: Tensor,
    taps: Tensor,
    dilation: int,
) -> Tensor:
    """On a row for each of the decoding `slots`, and then the chunks'. `taps` is [taps, width]."""
    x, history = x.contiguous(), (len(taps) - 1) * dilation

    def launch(
        out: Tensor | None, sequences: Tensor, decode_positions: Tensor | None, commits: bool
    ) -> None:
        _convolve[len(sequences), triton.cdiv(x.shape[1], COLUMNS)](
            x,
            out,
            sequences,
            decode_positions,
            states,
            taps,
            states.stride(0),
            WIDTH=x.shape[1],
            TAPS=len(taps),
            DILATION=dilation,
            COMMITS=commits,
            ROWS=CHUNK_ROWS if decode_positions is None else 1,
            AGES=triton.next_power_of_2(max(history, 1)),
            COLUMNS=COLUMNS,
        )

    if chunks and chunks.commits is not None:
        x, out = x.clone(), torch.zeros_like(x)  # the model may overwrite x; padding is in no chunk
        launch(out, chunks.whole, None, False)
        chunks.commits.append(lambda: launch(None, chunks.whole, None, True))
        return out
    out = torch.empty_like(x)
    if len(slots):
        launch(out, slots, positions, True)
    if chunks:
        launch(out, chunks.whole, None, True)
    return out


@triton.jit
def _convolve(
    x,
    out,
    sequences,
    positions,
    states,
    taps,
    slot_stride,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    COMMITS: tl.constexpr,
    ROWS: tl.constexpr,
    AGES: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Some channels of one sequence: of a decode if there are `positions`, and else of a chunk."""
    HISTORY: tl.constexpr = (TAPS - 1) * DILATION
    number = tl.program_id(0)
    if positions is None:
        slot, first, end, goes_on = read_chunk(sequences + ENTRY * number)
    else:
        slot, goes_on = tl.load(sequences + number).to(tl.int64), tl.load(positions + number) > 0
        first, end = number, number + 1
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    real = columns < WIDTH
    own = first.to(tl.int64) * WIDTH + columns
    recent = states + slot * slot_stride + columns
    if out is not None:
        for start in range(0, end - first, ROWS):
            rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
            live, total = real & (rows < end - first), tl.zeros((ROWS, COLUMNS), tl.float32)
            for tap in tl.static_range(TAPS):
                back = rows + (tap * DILATION - HISTORY)
                inputs = _inputs(x + own, recent, back, live, goes_on, WIDTH, HISTORY)
                total += inputs * tl.load(taps + tap * WIDTH + columns, real, 0.0)
            tl.store(out + own + rows * WIDTH, total, live)

    if COMMITS:
        ages = tl.arange(0, AGES).to(tl.int64)[:, None]
        kept = real & (ages < HISTORY) & (first < end)
        last = _inputs(x + own, recent, end - first - HISTORY + ages, kept, goes_on, WIDTH, HISTORY)
        tl.debug_barrier()  # a thread overwrites what another reads
        tl.store(recent + ages * WIDTH, last, kept)


@triton.jit
def _inputs(x, recent, rows, live, goes_on, WIDTH: tl.constexpr, HISTORY: tl.constexpr):
    """Rows below 0 are the state's."""
    own = tl.load(x + rows * WIDTH, live & (rows >= 0), 0.0).to(tl.float32)
    return own + tl.load(recent + (rows + HISTORY) * WIDTH, live & (rows < 0) & goes_on, 0.0)
