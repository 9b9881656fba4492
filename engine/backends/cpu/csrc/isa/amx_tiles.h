// The AMX instructions that we use, or scalar stand-ins for them. Every tile is 16 rows of 64
// bytes.
#pragma once

#include "avx512_vector.h"

namespace stoker {
namespace {

constexpr int kTileRows = 16;

#ifdef STOKER_STAND_IN
thread_local Words tiles[8][kTileRows];

inline void configure_tiles() {}
template <int kTile>
void tile_zero() {
  std::memset(tiles[kTile], 0, sizeof tiles[kTile]);
}
template <int kTile>
void tile_load(const void* from, size_t stride) {
  for (int row = 0; row < kTileRows; row++)
    tiles[kTile][row] = load<Words>(static_cast<const char*>(from) + row * stride);
}
template <int kTile>
void tile_store(void* to, size_t stride) {
  for (int row = 0; row < kTileRows; row++)
    store(static_cast<char*>(to) + row * stride, tiles[kTile][row]);
}
template <int kSums, int kLeft, int kRight>
void tile_dot() {
  for (int row = 0; row < kTileRows; row++) {
    Floats sum{};
    for (int pair = 0; pair < kTileRows; pair++)
      sum = dot_pairs(sum, Words{} + tiles[kLeft][row][pair], tiles[kRight][pair]);
    tiles[kSums][row] = Words(Floats(tiles[kSums][row]) + sum);
  }
}
#else
// In assembly, because GCC's intrinsics do not tell the optimiser which memory they touch.
inline void configure_tiles() {
  static constexpr struct alignas(64) {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t bytes_per_row[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } kConfig;
  // Loading is slow, but other libraries on this thread may have left their own configuration.
  alignas(64) char current[sizeof kConfig];
  asm volatile("sttilecfg %0" : "=m"(current));
  if (std::memcmp(current, &kConfig, sizeof kConfig)) asm volatile("ldtilecfg %0" ::"m"(kConfig));
}
template <int kTile>
inline void tile_zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}
template <int kTile>
inline void tile_load(const void* from, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}
template <int kTile>
inline void tile_store(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}
template <int kSums, int kLeft, int kRight>
inline void tile_dot() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
}
#endif

}  // namespace
}  // namespace stoker
