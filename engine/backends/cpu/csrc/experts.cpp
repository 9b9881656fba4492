#include "experts.h"

#include <numeric>

namespace stoker {
namespace {

struct Choice {
  int index;  // of an expert for a row, or of a row for an expert
  float weight;
};

void route(const Mixture& mixture, const float* logits, Choice* chosen) {
  const int count = mixture.experts.size();
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  // NaN has no order. It spoils the row's weights, whichever experts they go to.
  if (std::none_of(logits, logits + count, [](float logit) { return std::isnan(logit); }))
    std::partial_sort(order.begin(), order.begin() + mixture.top_k, order.end(), [&](int a, int b) {
      return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
    });
  const auto odds = [&](int rank) { return std::exp(logits[order[rank]] - logits[order[0]]); };
  float sum = 0;
  for (int rank = 0; rank < (mixture.normalize ? mixture.top_k : count); rank++) sum += odds(rank);
  for (int rank = 0; rank < mixture.top_k; rank++) chosen[rank] = {order[rank], odds(rank) / sum};
}

}  // namespace

void mix_experts(const Kernels& kernels, Workspace& work, const Mixture& mixture,
                 const Rows& router_logits, const Rows& in, const ExpertRows& own, Rows& out) {
  out.resize(in.count);
  std::vector<Choice> choices(in.count * mixture.top_k);
  work.pool.each_row(in.count, [&](int row) {
    route(mixture, router_logits[row], &choices[row * mixture.top_k]);
    std::fill_n(out[row], out.stride, 0.0f);
  });
  std::vector<std::vector<Choice>> rows_of(mixture.experts.size());
  for (int index = 0; const Choice& choice : choices)
    rows_of[choice.index].push_back({index++ / mixture.top_k, choice.weight});

  for (size_t expert = 0; expert < rows_of.size(); expert++) {
    const std::vector<Choice>& rows = rows_of[expert];
    if (rows.empty()) continue;
    own.in.resize(rows.size());
    work.pool.each_row(rows.size(),
                       [&](int row) { std::copy_n(in[rows[row].index], in.width, own.in[row]); });
    kernels.project(work, mixture.experts[expert].gate_up, own.in, own.hidden);
    kernels.project(work, mixture.experts[expert].down, own.hidden, own.out);
    work.pool.each_row(rows.size(), [&](int row) {
      const auto [index, weight] = rows[row];
      const float* part = own.out[row];
      float* sum = out[index];
      for (int i = 0, width = out.width; i < width; i++) sum[i] += weight * part[i];
    });
  }
}

}  // namespace stoker
