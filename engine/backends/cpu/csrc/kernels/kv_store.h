// Rotates queries and keys, and writes keys and values into their pages.
#pragma once

#include "formats.h"
#include "norm.h"

namespace stoker {
namespace {

inline void rotate(float* head, int dim, const std::vector<float>& norm, float eps,
                   const float* rotary) {
  if (!norm.empty()) rms_norm(head, dim, norm.data(), eps, head);
  const int half = dim / 2;
  for (int i = 0; i < half; i++) {
    const float a = head[i], b = head[half + i], cos = rotary[i], sin = rotary[half + i];
    head[i] = a * cos - b * sin;
    head[half + i] = b * cos + a * sin;
  }
}

// One KV head, and its query heads, for the rows that land in one page.
inline void store_page(const AttentionLayer& layer, const PageWrite& write, int head,
                       const Rows& rotary, Rows& qkv) {
  const KvPool& kv = *layer.kv;
  const int dim = kv.head_dim, group = layer.heads / kv.heads;
  Line* keys = kv.lines(layer.layer, write.page, head, KvPool::kKeys);
  Line* values = kv.lines(layer.layer, write.page, head, KvPool::kValues);
  // Unused tokens get a weight of zero, which would not cancel a NaN from the page's last owner.
  if (write.offset == 0) std::memset(values, 0, kv.part_lines * sizeof(Line));

  // Encoding reads on into the next head, or into the spare row that `Rows` keeps.
  uint16_t* encoded = thread_scratch().reserve<uint16_t>(kv.dim);
  for (int index = 0; index < write.count; index++) {
    const int row = write.row + index, token = write.offset + index;
    float* key = qkv[row] + (layer.heads + head) * dim;
    for (int query = head * group; query < (head + 1) * group; query++)
      rotate(qkv[row] + query * dim, dim, layer.q_norm, layer.eps, rotary[row]);
    rotate(key, dim, layer.k_norm, layer.eps, rotary[row]);

    encode<Bf16>(key, kv.dim, encoded);
    kv.put(keys, KvPool::kKeys, token, encoded);
    encode<Bf16>(key + kv.heads * dim, kv.dim, encoded);
    kv.put(values, KvPool::kValues, token, encoded);
  }
}

}  // namespace
}  // namespace stoker
