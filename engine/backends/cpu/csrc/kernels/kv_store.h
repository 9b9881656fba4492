// Rotates queries and keys, and writes keys and values into their pages.
#pragma once

#include "formats.h"
#include "norm.h"

namespace stoker {
namespace {

inline void rotate(float* head, int dim, const std::vector<float>& norm, float eps,
                   const float* rotary, int half) {
  if (!norm.empty()) rms_norm(head, dim, norm.data(), eps, head);
  for (int i = 0; i < half; i++) {
    const float a = head[i], b = head[half + i], cos = rotary[i], sin = rotary[half + i];
    head[i] = a * cos - b * sin;
    head[half + i] = b * cos + a * sin;
  }
}

// A KV head's query heads, in the rows that land in one page.
inline void rotate_queries(const AttentionLayer& layer, const Step& step, const PageWrite& write,
                           int head, const Rows& rotary, Rows& qkv) {
  const int dim = layer.kv->head_dim, group = layer.heads / layer.kv->heads;
  for (int row = write.row; row < write.row + write.count; row++) {
    float* queries = qkv[row] + head * group * dim;
    for (int query = 0; query < group; query++)
      rotate(queries + query * dim, dim, layer.q_norm, layer.eps, rotary[row], rotary.width / 2);
    if (!layer.growth_rate) continue;
    const float periods = step.positions[row] / layer.growth_period;
    const float growth = 1 + layer.growth_rate * std::log1p(periods);
    for (int i = 0; i < group * dim; i++) queries[i] *= growth;
  }
}

inline void store_page(const AttentionLayer& layer, const PageWrite& write, int head,
                       const Rows& rotary, Rows& qkv) {
  const KvCache& kv = *layer.kv;
  const int dim = kv.head_dim;
  Line* keys = kv.lines(write.page, head, KvCache::kKeys);
  Line* values = kv.lines(write.page, head, KvCache::kValues);
  // Unused tokens get a weight of zero, which would not cancel a NaN from the page's last owner.
  if (write.offset == 0) std::memset(values, 0, kv.part_lines * sizeof(Line));

  // Encoding reads on into the next head, or into the spare row that `Rows` keeps.
  uint16_t* encoded = thread_scratch().reserve<uint16_t>(kv.dim);
  for (int index = 0; index < write.count; index++) {
    const int row = write.row + index, token = write.offset + index;
    float *key = qkv[row] + (layer.heads + head) * dim, *value = key + kv.heads * dim;
    rotate(key, dim, layer.k_norm, layer.eps, rotary[row], rotary.width / 2);
    if (!layer.v_norm.empty()) rms_norm(value, dim, layer.v_norm.data(), layer.eps, value);

    encode<Bf16>(key, kv.dim, encoded);
    kv.put(keys, KvCache::kKeys, token, encoded);
    encode<Bf16>(value, kv.dim, encoded);
    kv.put(values, KvCache::kValues, token, encoded);
  }
}

}  // namespace
}  // namespace stoker
