// Reads GGUF's quantised types into one form.
#pragma once

#include <string>

#include "blocks.h"

namespace stoker {

// One column's run, with the fields of `Scaling`.
struct ColumnRun {
  uint8_t codes[kRunBlocks][kBlockDepth];
  uint16_t units[2];
  uint16_t halves[kRunBlocks];
  uint8_t subs[kRunBlocks][2];
};

struct GgufType {
  const char* name;
  int depth, bytes;  // of GGUF's own block
  BlockLayout layout;
  // Reads one of those into the run, from `block` on.
  void (*read)(const uint8_t* data, int block, ColumnRun&);
};

// Throws for a type that the kernels do not have.
const GgufType& gguf_type(const std::string& name);

// Rounds 32 floats to a block of Q8_0.
void quantize_block(const float* values, int block, ColumnRun&);

}  // namespace stoker
