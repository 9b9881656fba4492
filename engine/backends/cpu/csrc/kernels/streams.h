// Arithmetic on rows that hold several streams of one width, side by side.
#pragma once

#include "vector.h"

namespace stoker {
namespace {

inline void spread_streams(Pool& pool, const Rows* weights, const Rows& in, Rows& out) {
  out.resize(in.count);
  pool.each_row(in.count, [&](int row) {
    for (int stream = 0, width = in.width; stream < out.width / width; stream++) {
      const float *from = in[row], weight = weights ? (*weights)[row][stream] : 1;
      float* to = out[row] + stream * width;
      for (int i = 0; i < width; i++) to[i] = from[i] * weight;
    }
  });
}

inline void mean_of_streams(Pool& pool, const Rows& in, Rows& out) {
  out.resize(in.count);
  pool.each_row(in.count, [&](int row) {
    for (int i = 0; i < out.width; i += kLanes) {
      Floats sum{};
      for (int start = 0; start < in.width; start += out.width) sum += load(in[row] + start + i);
      store(out[row] + i, sum / float(in.width / out.width));
    }
  });
}

inline void dot_streams(Pool& pool, const Rows& a, const Rows& b, Rows& out) {
  out.resize(a.count);
  pool.each_row(a.count, [&](int row) {
    for (int stream = 0, width = a.width / out.width; stream < out.width; stream++) {
      Floats sum{};
      for (int i = stream * width, end = i + width; i < end; i += kLanes)
        sum = multiply_add(load_first(a[row] + i, end - i, 0), load_first(b[row] + i, end - i, 0),
                           sum);
      out[row][stream] = sum_of(sum);
    }
  });
}

}  // namespace
}  // namespace stoker
