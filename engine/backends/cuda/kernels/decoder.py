"""Reads tiles of a matrix in any of `forms`, for use inside kernels.

A thread takes a unit: one wide load of codes, and their scales. At the memory's full rate there is
time for about five instructions a weight, and converting an integer takes as long as eight. So a
code is masked into a float's mantissa, and one multiply-add makes the weight of that.
"""

import triton
import triton.language as tl

from .. import forms

UNIT, DENSE = tl.constexpr(forms.UNIT), tl.constexpr(forms.DENSE)
# IQ4's 16 levels plus 128, a byte each, with the first in the lowest.
IQ4_LEVELS = tl.constexpr((0x3F2D1801, 0x766A5D4F, 0xA6998D81 - 2**32, 0xF1D9C5B5 - 2**32))


@triton.jit
def load_weights(data, FORM: tl.constexpr, rows, start, DEPTH: tl.constexpr, DTYPE: tl.constexpr):
    """[rows, DEPTH] from the stored column `start`, a multiple of DEPTH. All `rows` must exist.

    Past a row's end come other weights, which the zeros of `load_inputs` cancel.
    """
    return unpack(fetch(data, FORM, rows, start, DEPTH, DTYPE), FORM)


@triton.jit
def fetch(data, FORM: tl.constexpr, rows, start, DEPTH: tl.constexpr, DTYPE: tl.constexpr):
    """The loads of `load_weights`, whose results take few registers until they are unpacked."""
    rows = rows.to(tl.int64)
    if FORM.kind == DENSE:
        columns = start + tl.arange(0, DEPTH)[None, :]
        cells = data.to(tl.pointer_type(DTYPE)) + rows[:, None] * FORM.depth + columns
        fetched = tl.load(cells, columns < FORM.depth, 0.0)
    else:
        SHARERS: tl.constexpr = 2 if FORM.low_bits == 8 else 1  # a load has four words at most
        WORDS: tl.constexpr = FORM.low_bits // SHARERS
        runs = start // UNIT * SHARERS + tl.arange(0, DEPTH // UNIT * SHARERS)[None, :, None]
        runs = tl.minimum(runs, FORM.units * SHARERS - 1)
        rows, units, word = rows[:, None, None], runs // SHARERS, tl.arange(0, WORDS)[None, None, :]
        words = data.to(tl.pointer_type(tl.int32))
        own = words + rows * (FORM.units * FORM.low_bits)
        low = tl.load(own + (runs * WORDS + word), eviction_policy="evict_first")
        high, half = low, word // (WORDS // 2)
        if FORM.high_bits > 0:
            own = words + FORM.high_at // 4 + rows * (FORM.units * FORM.high_bits)
            high = tl.load(own + units * FORM.high_bits)
            if FORM.high_bits == 2:
                high = tl.where(half == 0, high, tl.load(own + units * 2 + 1))
            high >>= word % (WORDS // FORM.high_bits) * FORM.high_bits
        units += FORM.skipped
        header = data + FORM.headers_at + rows * (FORM.blocks * FORM.header_bytes)
        header += units // FORM.block_units * FORM.header_bytes
        scale, offset = _scales(header, units % FORM.block_units, half, FORM.kind)
        if FORM.gains_at > 0:
            gain = _read(data + FORM.gains_at, rows, tl.float32)
            scale, offset = scale * gain, offset * gain
        # An instruction takes one constant. With a zero that the compiler cannot see through, the
        # exponents stay in registers, and masking a code and adding its exponent is one.
        zero = data.to(tl.int64).to(tl.int32) & 1
        fetched = low, high, (scale, offset, zero)
    return fetched


@triton.jit
def unpack(fetched, FORM: tl.constexpr):
    if FORM.kind == DENSE:
        tile = fetched
    else:
        low, high, scaling = fetched
        tile = _fields(low, high, scaling, FORM, 0, 1)
        tile = tile.reshape(low.shape[0], low.shape[1] * low.shape[2] * 32 // FORM.low_bits)
    return tile


@triton.jit
def load_inputs(x, live, data, FORM: tl.constexpr, columns):
    """What the weights of those stored columns multiply, in the `live` rows that start at `x`."""
    columns, exist = true_columns(data, FORM, columns)
    return tl.load(x + columns, exist & live, 0.0)


@triton.jit
def true_columns(data, FORM: tl.constexpr, stored):
    """With whether each exists, or is padding or was cut off."""
    if FORM.order_at > 0:
        order = (data + FORM.order_at).to(tl.pointer_type(tl.int32))
        columns = tl.load(order + stored, stored < FORM.units * UNIT, -1)
    else:
        columns = stored - FORM.lead
    exist = columns < FORM.depth
    if FORM.order_at > 0 or FORM.lead > 0:
        exist &= columns >= 0
    return columns, exist


@triton.jit
def _scales(header, unit, half, KIND: tl.constexpr):
    """A weight is scale * level - offset. `unit` counts within the block, and `half` the unit's."""
    if KIND == "Q4_K" or KIND == "Q5_K":
        both, shift = _read(header, 0, tl.int32), unit % 4 * 8
        steps, least = _read(header, 1, tl.int32) >> shift, _read(header, 2, tl.int32) >> shift
        rest = _read(header, 3, tl.int32) >> shift
        steps = tl.where(unit < 4, steps & 63, rest & 15 | steps >> 2 & 48)
        least = tl.where(unit < 4, least & 63, rest >> 4 & 15 | least >> 2 & 48)
        scale, offset = _half(both) * steps, _half(both >> 16) * least
    elif KIND == "Q2_K":
        both, pair = _read(header, 4, tl.int32), _read(header, unit, tl.uint16) >> half * 8
        scale, offset = _half(both) * (pair & 15), _half(both >> 16) * (pair >> 4 & 15)
    elif KIND == "Q3_K":
        low = _read(header, unit % 4, tl.uint16) >> half * 8 + unit // 4 * 4
        high = _read(header, 4 + unit % 2, tl.uint16) >> half * 8 + unit // 2 * 2
        scale = _half(_read(header, 6, tl.uint16)) * ((low & 15 | (high & 3) << 4) - 32)
        offset = scale * 4
    elif KIND == "Q6_K":
        steps = _read(header, unit, tl.uint16) << 24 - half * 8 >> 24
        scale = _half(_read(header, 8, tl.uint16)) * steps
        offset = scale * 32
    elif KIND == "IQ4_XS":
        first, low = _read(header, 0, tl.int32), _read(header, 1, tl.int32) >> unit * 4
        scale = _half(first) * ((low & 15 | (first >> 16 + unit * 2 & 3) << 4) - 32)
        offset = scale * 128
    elif KIND == "INT4":
        scale = _half(_read(header, 0, tl.uint8) | _read(header, 1, tl.uint8) << 8)
        offset = scale * _read(header, 2, tl.uint8)
    elif KIND == "MXFP4":  # `_fields` reads E2M1 2**14 times too small, and E4M3 2**8 times
        scale, offset = (_read(header, 0, tl.uint8) + 14 << 23).to(tl.float32, bitcast=True), 0.0
    elif KIND == "NVFP4":
        code = _read(header, unit, tl.uint16) >> half * 8 & 255
        scale, offset = tl.where(code == 127, 0.0, _half((code & 127) << 7) * 2.0**22), 0.0
    elif KIND == "FP8":
        scale, offset = _read(header, 0, tl.float32) * 2.0**8, 0.0
    else:
        scale = _half(_read(header, 0, tl.uint16))
        offset = scale * (8 if KIND == "Q4_0" else 16 if KIND == "Q5_0" else 128)
    return scale, offset


@triton.jit
def _fields(low, high, scaling, FORM: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr):
    """The weights of every STEP-th field of each word. Joining keeps them in the word's thread."""
    BITS: tl.constexpr = FORM.low_bits
    AT: tl.constexpr = FIRST * BITS
    PLACE: tl.constexpr = 15  # of a byte of codes: the top of a mantissa
    if STEP * BITS < 32:
        weights = tl.join(
            _fields(low, high, scaling, FORM, FIRST, 2 * STEP),
            _fields(low, high, scaling, FORM, FIRST + STEP, 2 * STEP),
        )
    elif FORM.kind == "MXFP4" or FORM.kind == "NVFP4" or FORM.kind == "FP8":
        # As float16, two at once: the sign on top, and the exponent ending at bit 10.
        LOWEST: tl.constexpr = 9 if BITS == 4 else 7
        sizes = _moved(low, AT % 16, LOWEST) & (2 ** (BITS - 1) - 1 << LOWEST) * 0x10001
        signs = _moved(low, AT % 16 + BITS - 1, 15) & 0x80008000 - 2**32
        weights = _half((sizes | signs) >> AT // 16 * 16) * scaling[0]
    elif FORM.kind == "IQ4_NL" or FORM.kind == "IQ4_XS":
        odd = _moved(low, AT + 2, 31) < 0
        lower = tl.where(odd, IQ4_LEVELS[1], IQ4_LEVELS[0])
        upper = tl.where(odd, IQ4_LEVELS[3], IQ4_LEVELS[2])
        level = tl.where(_moved(low, AT + 3, 31) < 0, upper, lower) >> (_moved(low, AT, 3) & 24)
        weights = _scaled((level & 255) << PLACE, PLACE, scaling)
    elif FORM.high_bits > 0:  # the planes are merged for the four bytes of a word at once
        codes = low >> AT % 8 & (2**BITS - 1) * 0x01010101
        codes |= _moved(high, AT % 8, BITS) & (2**FORM.high_bits - 1 << BITS) * 0x01010101
        weights = _scaled(_moved(codes, AT // 8 * 8, PLACE) & 255 << PLACE, PLACE, scaling)
    else:  # the codes of one byte share a shift
        TO: tl.constexpr = PLACE + AT % 8
        weights = _scaled(_moved(low, AT, TO) & 2**BITS - 1 << TO, TO, scaling)
    return weights


@triton.jit
def _scaled(code, AT: tl.constexpr, scaling):
    """For a code whose lowest bit is AT. Under this exponent, the float is 2**(23 - AT) + code."""
    scale, offset, zero = scaling
    biased = (code | 150 - AT << 23 + zero).to(tl.float32, bitcast=True)
    return biased * scale - (offset + scale * 2.0 ** (23 - AT))


@triton.jit
def _moved(word, FROM: tl.constexpr, TO: tl.constexpr):
    return word << TO - FROM if TO >= FROM else word >> FROM - TO


@triton.jit
def _half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _read(start, index, TYPE: tl.constexpr):
    value = tl.load(start.to(tl.pointer_type(TYPE)) + index)
    return value if value.dtype == tl.float32 else value.to(tl.int32)
