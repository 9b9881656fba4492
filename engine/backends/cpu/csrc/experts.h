// A mixture of experts: each token is routed, and each expert multiplies all its tokens at once.
#pragma once

#include "kernels.h"

namespace stoker {

struct Expert {
  Projection gate_up, down;
};

struct Mixture {
  std::vector<Expert> experts;
  int width;  // of an expert's hidden layer
  int top_k;
  bool normalize, is_sigmoid;
  std::vector<float> choice_bias, scales;  // for each expert, or empty
};

// A row adds its experts up in the order of their ranks, so the batch does not matter.
void mix_experts(const Kernels&, Workspace&, const Mixture&, const Rows& router_logits,
                 const Rows& in, Rows& out);

}  // namespace stoker
