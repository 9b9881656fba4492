// Moves weights into and out of a quantised Matrix. It is the same for every instruction set.
#pragma once

#include "../matrix.h"
#include "gguf_types.h"

namespace stoker {

// Sources of floats are rounded to `type`, which is then Q8_0.
void pack_quantized_strip(const Sources&, const GgufType& type, const Matrix&, int strip);
void unpack_quantized_column(const Matrix&, int column, float* out);

}  // namespace stoker
