// Draws and scores tokens without sorting the vocabulary. engine/sampling/noise.py has the method.
#pragma once

#include "vector.h"

namespace stoker {
namespace {

// A row of logits, copied so that whole vectors can be read from it.
struct Logits {
  float* values;
  int size, padded;
  float max;  // NaN if any logit is

  Logits(const float* logits, int size) : size(size), padded(round_up(size, kLanes)) {
    values = thread_scratch().reserve<float>(padded);
    std::copy_n(logits, size, values);
    std::fill(values + size, values + padded, -kInfinity);
    Floats largest = splat(-kInfinity);
    Ints nan{};
    for (int i = 0; i < padded; i += kLanes) {
      const Floats v = load(values + i);
      largest = maximum(largest, v);
      nan |= v != v;
    }
    max = any(nan) ? std::numeric_limits<float>::quiet_NaN() : max_of(largest);
  }

  // The `count` likeliest tokens, likeliest first; of equals, the lower id.
  std::vector<int> likeliest(int count) const {
    std::vector<std::pair<float, int>> heap;  // (-logit, token), the least likely on top
    for (int token = 0; token < count; token++) heap.emplace_back(-values[token], token);
    std::make_heap(heap.begin(), heap.end());
    for (int i = count / kLanes * kLanes; count > 0 && i < padded; i += kLanes) {
      if (!any_above(load(values + i), -heap[0].first)) continue;
      for (int token = std::max(i, count); token < i + kLanes; token++) {
        if (!(values[token] > -heap[0].first)) continue;
        std::pop_heap(heap.begin(), heap.end());
        heap.back() = {-values[token], token};
        std::push_heap(heap.begin(), heap.end());
      }
    }
    std::sort_heap(heap.begin(), heap.end());
    std::vector<int> tokens;
    for (const auto& entry : heap) tokens.push_back(entry.second);
    return tokens;
  }
};

// The least weight among the fewest, heaviest tokens that hold `share` of the mass. A histogram
// over the weights' leading bits finds the bin where that happens, and only that bin is sorted.
inline float nucleus_edge(const float* weights, int size, double share) {
  constexpr int kShift = 19, kBins = (0x3F800000 >> kShift) + 1;  // weights are at most 1
  std::array<double, kBins> masses{};
  for (int token = 0; token < size; token++)
    if (weights[token] > 0)
      masses[std::bit_cast<uint32_t>(weights[token]) >> kShift] += weights[token];
  double missing = 0;
  for (double mass : masses) missing += mass * share;
  uint32_t bin = kBins - 1;
  for (; bin > 0 && masses[bin] < missing; bin--) missing -= masses[bin];

  std::vector<float> candidates;
  for (int token = 0; token < size; token++)
    if (std::bit_cast<uint32_t>(weights[token]) >> kShift == bin)
      candidates.push_back(weights[token]);
  std::sort(candidates.begin(), candidates.end(), std::greater<>());
  for (float weight : candidates)
    if ((missing -= weight) <= 0) return weight;
  return std::bit_cast<float>(bin << kShift);  // rounding left a sliver of the mass over
}

template <class T>
inline T mix(T x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

// The token with the greatest weight / waiting time, among those that weigh at least `least`.
inline int race(const float* weights, int padded, float least, const Draw& draw) {
  const uint32_t low = mix(draw.position ^ uint32_t(draw.key));
  const uint32_t high = mix(low ^ uint32_t(draw.key >> 32));
  int winner = kNoToken;
  double best = 0;
  for (int i = 0; i < padded; i += kLanes) {
    const Floats weight = load(weights + i);
    const Words bits = mix(mix(Words(lane_numbers() + i) ^ low) + high);
    // A waiting time is at least its uniform number, which rules out nearly all without a
    // logarithm.
    const Floats uniform = __builtin_convertvector(Ints(bits >> 1), Floats) * 0x1.FFFp-32f;
    const Ints contends = (weight >= least) & (weight > uniform * float(best));
    if (!any(contends)) continue;
    for (int lane = 0; lane < kLanes; lane++) {
      if (!contends[lane]) continue;
      const double speed = weight[lane] / -std::log1p(-(bits[lane] + 0.5) * 0x1p-32);
      if (speed > best) best = speed, winner = i + lane;
    }
  }
  return winner;
}

inline int draw(const float* row, int size, const Draw& draw) {
  const Logits logits(row, size);
  if (!std::isfinite(logits.max)) return kNoToken;
  if (draw.temperature == 0) return logits.likeliest(1)[0];

  const bool limited = draw.top_k > 0 && draw.top_k < size;
  const float floor = limited ? row[logits.likeliest(draw.top_k).back()] : -kInfinity;
  const float sharpness = std::clamp(kLog2E / draw.temperature, 1e-30, 1e30);
  float* weights = logits.values;
  for (int i = 0; i < logits.padded; i += kLanes) {
    const Floats v = load(weights + i);
    const Ints kept = v >= floor;
    store(weights + i, any(kept) ? kept ? exp2((v - logits.max) * sharpness) : Floats{} : Floats{});
  }
  const float edge = draw.top_p < 1 ? nucleus_edge(weights, size, draw.top_p) : 0;
  return race(weights, logits.padded, std::max(edge, float(draw.min_p)), draw);
}

inline Score score(const float* row, int size, int token, int top) {
  const Logits logits(row, size);
  Floats sum{};
  for (int i = 0; i < logits.padded; i += kLanes)
    sum += exp2((load(logits.values + i) - logits.max) * kLog2E);
  const float log_sum = std::log(sum_of(sum));
  Score score{row[token] - logits.max - log_sum, logits.likeliest(std::min(top, size)), {}};
  for (int other : score.top_tokens)
    score.top_logprobs.push_back(row[other] - logits.max - log_sum);
  return score;
}

}  // namespace
}  // namespace stoker
