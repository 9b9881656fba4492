// Reads the codes and the scales of kLanes columns of a quantised block.
#pragma once

#include "vector.h"

namespace stoker {
namespace {

template <BlockLayout kLayout>
class BlockReader {
 public:
  BlockReader(const uint8_t* run, int index, int column)
      : run_(run),
        block_(run + kLayout.header_bytes() + index * kLayout.block_bytes()),
        index_(index),
        column_(column) {}

  [[gnu::always_inline]] Words codes(int step) const {
    const uint8_t* planes = block_ + kLayout.scale_bytes() + column_ * kStepDepth;
    Words codes{};
    each_piece<kLayout.bits>(step, [&](int plane, int in_plane, int in_code, uint32_t mask) {
      codes |= load<Words>(planes + plane * kPlaneBytes) >> (in_plane - in_code) & mask << in_code;
    });
    return kLayout.scaling == Scaling::kFp4 ? fp4_codes(codes) : codes;
  }

  // Of the block's first half, or its second.
  Floats scale(int half) const {
    if (kLayout.scaling == Scaling::kHalf) return load_halves(block_ + 2 * column_);
    if (kLayout.scaling == Scaling::kFp4)
      return Floats((Words(load_bytes(run_ + index_ * kStrip + column_)) & 0xFF) << 23);
    return unit(0) * sub(kLayout.scaling == Scaling::kSubPerHalf ? half : 0);
  }

  Floats offset() const {
    const Floats minimum = unit(1) * sub(1);
    return kLayout.zero ? scale(0) * float(kLayout.zero) - minimum : -minimum;
  }

 private:
  Floats unit(int which) const { return load_halves(run_ + which * kScaleBytes + 2 * column_); }
  Floats sub(int which) const { return to_floats(load_bytes(block_ + which * kStrip + column_)); }

  const uint8_t *run_, *block_;
  int index_, column_;
};

}  // namespace
}  // namespace stoker
