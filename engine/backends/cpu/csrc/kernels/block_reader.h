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
    if (kLayout.codebook == Codebook::kNone) return codes;
    return look_up(kCodebooks[int(kLayout.codebook)], codes);
  }

  // These two are of the block's first half, or its second.
  Floats scale(int half) const {
    if (kLayout.has_halves()) return load_halves(block_ + 2 * column_);
    if (kLayout.is(kPower)) return Floats((Words(header_sub()) & 0xFF) << 23);
    if (kLayout.is(kSub)) return unit(0) * to_floats(header_sub());
    if (kLayout.is(kNibblesPerHalf)) return unit(0) * to_floats(sub(half) & 15);
    if (!kLayout.is(kFloatPerHalf))
      return unit(0) * to_floats(sub(kLayout.is(kSubPerHalf) ? half : 0));
    const Floats normal = Floats((sub(half) << 20) + (119 << 23));
    return -maximum(-normal, 0x1p-7f - 2 * normal);  // the second is for subnormals
  }

  Floats offset(int half) const {
    if (kLayout.is(kHalfAndZero)) return scale(0) * to_floats(header_sub());
    if (kLayout.is(kNibblesPerHalf)) return -unit(1) * to_floats(sub(half) >> 4 & 15);
    const Floats minimum = unit(1) * to_floats(sub(1));
    return kLayout.zero ? scale(0) * float(kLayout.zero) - minimum : -minimum;
  }

 private:
  using enum Scaling;

  Floats unit(int which) const { return load_halves(run_ + which * kScaleBytes + 2 * column_); }
  Ints sub(int which) const { return load_bytes(block_ + which * kStrip + column_); }
  Ints header_sub() const { return load_bytes(run_ + kLayout.header_subs(index_) + column_); }

  const uint8_t *run_, *block_;
  int index_, column_;
};

}  // namespace
}  // namespace stoker
