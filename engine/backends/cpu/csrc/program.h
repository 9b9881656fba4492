// A forward pass, recorded once and replayed for each step: the CPU's counterpart of a CUDA graph.
#pragma once

#include <deque>

#include "experts.h"
#include "kernels.h"

namespace stoker {

class Program {
 public:
  Program(const std::string& instruction_set, int threads, int layers, int heads, int kv_heads,
          int head_dim, bool kv_of_bytes);

  // The program owns what these return.
  // With `quantize`, floats are rounded to Q8_0.
  Matrix& pack(const Sources&, bool quantize, Role, const std::vector<float>& bias);
  Rows& rows(int width) { return buffers_.emplace_back(width); }

  // Each of these records an operation.
  void embed(const Matrix& table, int first_token, int end_token, float scale, Rows& out);
  void rotary(std::vector<float> frequencies, Rows& out);
  void add_norm(const Rows* addend, Rows& residual, std::vector<float> weight, float eps,
                Rows& out);
  void linear(Projection, const Rows& in, Rows& out);
  void experts(Mixture, const Rows& router_logits, const Rows& in, Rows& out);
  void attend(int layer, std::vector<float> q_norm, std::vector<float> k_norm, float eps,
              float scale, int window, const Rows& rotary, Rows& qkv, Rows& out);
  void keep_outputs(const Rows& in, Rows& out);
  void call(std::function<void()> callback);

  void run(Step::Ints tokens, Step::Ints positions, std::vector<const int32_t*> row_pages,
           Step::Ints output_rows);

  // Whole pages as [token][layer][keys | values][head][channel]. A save lasts until the next one.
  uint16_t* save_pages(const std::vector<int>& pages);
  void load_pages(const std::vector<int>& pages, const uint16_t* from);
  size_t values_per_token() const { return size_t(kv.layers) * 2 * kv.heads * kv.head_dim; }

  const Kernels& kernels;
  Workspace work;
  KvPool kv;

 private:
  template <class Move>
  void each_token(const std::vector<int>& pages, Move move);

  const int heads_;
  Arena weights_;
  Memory saved_;
  std::deque<Matrix> matrices_;
  std::deque<Rows> buffers_;
  std::vector<std::function<void(const Step&)>> operations_;
};

}  // namespace stoker
