// The kernels that each instruction set provides.
#pragma once

// Everything that kernels/ uses from the standard library is included here, ahead of any change of
// target. Its inline functions are shared between the sets, so they must run on every CPU.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <string>
#include <type_traits>
#include <vector>

#include "kv_pool.h"
#include "matrix.h"
#include "pool.h"
#include "step.h"

namespace stoker {

struct Workspace {
  explicit Workspace(int threads) : pool(threads) {}

  Pool pool;
  Memory operands, scales, partials;
  Rows expert_in, expert_hidden, expert_out, expert_results;
};

struct AttentionLayer {
  const KvPool* kv;
  int layer, heads;
  std::vector<float> q_norm, k_norm;  // empty if the model has none
  float eps, scale;
  int window;  // keys that a token sees, its own included
};

struct Draw {
  double temperature;
  int64_t top_k;
  double top_p, min_p;
  uint64_t key;
  uint32_t position;
};

struct Score {
  float logprob;
  std::vector<int> top_tokens;
  std::vector<float> top_logprobs;
};

constexpr int kNoToken = -1;

struct Kernels {
  void (*pack_strip)(const Sources&, const Matrix&, int strip);
  void (*unpack_column)(const Matrix&, int column, float* out);
  void (*dense_linear)(Workspace&, const Matrix&, const Rows& in, Rows& out);
  void (*quantized_linear)(Workspace&, const Matrix&, const Rows& in, Rows& out);
  void (*add_norm)(Pool&, const Rows* addend, Rows& residual, const float* weight, float eps,
                   Rows& out);
  // `rotary` holds each row's cosines, then its sines.
  using Attend = void(Workspace&, const Step&, const AttentionLayer&, const Rows& rotary, Rows& qkv,
                      Rows& out);
  Attend *attend, *attend_bytes;
  int (*draw)(const float* logits, int size, const Draw&);
  Score (*score)(const float* logits, int size, int token, int top);
  KvPool::Format kv_format;  // in which `attend` takes KV

  void project(Workspace& work, const Projection& matrices, const Rows& in, Rows& out) const {
    for (const Matrix* matrix : matrices)
      (matrix->layout ? quantized_linear : dense_linear)(work, *matrix, in, out);
  }
};

extern const Kernels kPortable, kAvx2, kAvxVnni, kAvx512Vnni, kAvx512, kAmx;
extern const Kernels kAvx512VnniStandIn, kAvx512StandIn, kAmxStandIn;

// What this CPU can run, fastest first. "portable" is followed only by stand-ins.
std::vector<std::string> instruction_sets();
const Kernels& kernels_for(const std::string& instruction_set);

}  // namespace stoker

// Compiles the functions up to STOKER_END_TARGET for the given CPU features.
#define STOKER_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define STOKER_BEGIN_TARGET(features) \
  STOKER_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define STOKER_END_TARGET STOKER_PRAGMA(clang attribute pop)
#else
#define STOKER_BEGIN_TARGET(features) \
  STOKER_PRAGMA(GCC push_options) STOKER_PRAGMA(GCC target(features))
#define STOKER_END_TARGET STOKER_PRAGMA(GCC pop_options)
#endif
