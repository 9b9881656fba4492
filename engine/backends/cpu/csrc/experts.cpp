#include "experts.h"

#include <numeric>

namespace stoker {
namespace {

constexpr int kMostRows = 1024;      // at a time, since each keeps its results from all its experts
constexpr float kLeastSum = 1e-20f;  // of scores, all of which a sigmoid may round to zero

struct Choice {
  int expert;
  float weight;
};

void route(const Mixture& mixture, const float* logits, Choice* chosen) {
  const int count = mixture.experts.size();
  const float peak = mixture.is_sigmoid ? 0 : *std::max_element(logits, logits + count);
  const auto score = [&](int expert) {
    return mixture.is_sigmoid ? 1 / (1 + std::exp(-logits[expert]))
                              : std::exp(logits[expert] - peak);
  };
  std::vector<float> merits(logits, logits + count);
  if (!mixture.choice_bias.empty())
    for (int n = 0; n < count; n++) merits[n] = score(n) + mixture.choice_bias[n];
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  // NaN has no order. It spoils the row's weights, whichever experts they go to.
  if (std::ranges::none_of(merits, [](float merit) { return std::isnan(merit); }))
    std::partial_sort(order.begin(), order.begin() + mixture.top_k, order.end(), [&](int a, int b) {
      return merits[a] != merits[b] ? merits[a] > merits[b] : a < b;
    });
  const int summed = mixture.normalize ? mixture.top_k : mixture.is_sigmoid ? 0 : count;
  float sum = summed ? kLeastSum : 1;
  for (int rank = 0; rank < summed; rank++) sum += score(order[rank]);
  for (int rank = 0; rank < mixture.top_k; rank++) {
    const int expert = order[rank];
    chosen[rank] = {expert,
                    score(expert) / sum * (mixture.scales.empty() ? 1 : mixture.scales[expert])};
  }
}

// For the rows from `first` on. A place is a row's choice of an expert: row * top_k + rank.
void mix_rows(const Kernels& kernels, Workspace& work, const Mixture& mixture,
              const Rows& router_logits, const Rows& in, int first, Rows& out) {
  const int rows = std::min(in.count - first, kMostRows), top_k = mixture.top_k;
  std::vector<Choice> choices(rows * top_k);
  work.pool.each_row(
      rows, [&](int row) { route(mixture, router_logits[first + row], &choices[row * top_k]); });
  std::vector<std::vector<int>> places_of(mixture.experts.size());
  for (int place = 0; const Choice& choice : choices) places_of[choice.expert].push_back(place++);

  Rows& results = work.expert_results;
  results.reshape(choices.size(), out.width);
  const auto run_expert = [&](int expert, Workspace& own) {
    const std::vector<int>& places = places_of[expert];
    own.expert_in.reshape(places.size(), in.width);
    own.expert_hidden.reshape(0, mixture.width), own.expert_out.reshape(0, out.width);
    own.pool.each_row(places.size(), [&](int row) {
      std::copy_n(in[first + places[row] / top_k], in.width, own.expert_in[row]);
    });
    kernels.project(own, mixture.experts[expert].gate_up, own.expert_in, own.expert_hidden);
    kernels.project(own, mixture.experts[expert].down, own.expert_hidden, own.expert_out);
    own.pool.each_row(places.size(), [&](int row) {
      std::copy_n(own.expert_out[row], out.width, results[places[row]]);
    });
  };

  // An expert is best left to one thread, which then waits for no other. But all of them share one
  // that has over half of a thread's part of the work.
  std::vector<int> small;
  for (size_t expert = 0; expert < places_of.size(); expert++)
    if (2 * places_of[expert].size() * work.pool.size() > choices.size()) {
      run_expert(expert, work);
    } else if (!places_of[expert].empty()) {
      small.push_back(expert);
    }
  work.pool.each(small.size(), [&](int index) {
    static thread_local Workspace alone(1);
    run_expert(small[index], alone);
  });

  work.pool.each_row(rows, [&](int row) {
    float* sum = out[first + row];
    std::fill_n(sum, out.stride, 0.0f);
    for (int place = row * top_k; place < (row + 1) * top_k; place++) {
      const float *result = results[place], weight = choices[place].weight;
      for (int i = 0, width = out.width; i < width; i++) sum[i] += weight * result[i];
    }
  });
}

}  // namespace

void mix_experts(const Kernels& kernels, Workspace& work, const Mixture& mixture,
                 const Rows& router_logits, const Rows& in, Rows& out) {
  out.resize(in.count);
  for (int first = 0; first < in.count; first += kMostRows)
    mix_rows(kernels, work, mixture, router_logits, in, first, out);
}

}  // namespace stoker
