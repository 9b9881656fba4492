// A causal convolution of each channel on its own, whose state is its last inputs.
#pragma once

#include "kernels.h"

namespace stoker {

struct Convolution {
  int taps, dilation;
  std::vector<float> weights;  // [tap][channel]; the last tap is the token's own
};

void convolve(Pool&, const Convolution&, const std::vector<StateRun>&, const Rows& in, Rows& out);

}  // namespace stoker
