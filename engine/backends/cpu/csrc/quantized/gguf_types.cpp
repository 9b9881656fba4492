#include "gguf_types.h"

#include <cmath>
#include <stdexcept>

namespace stoker {
namespace {

constexpr int kHalfBlock = kBlockDepth / 2;

template <class T>
T read(const uint8_t* data) {
  T value;
  std::memcpy(&value, data, sizeof value);
  return value;
}

void read_nibbles(const uint8_t* __restrict data, uint8_t* __restrict codes) {
  for (int i = 0; i < kHalfBlock; i++)
    codes[i] = data[i] & 15, codes[kHalfBlock + i] = data[i] >> 4;
}

// | scale | 32 signed bytes |
void read_q8_0(const uint8_t* __restrict data, int block, ColumnRun& run) {
  run.halves[block] = read<uint16_t>(data);
  for (int i = 0; i < kBlockDepth; i++) run.codes[block][i] = data[2 + i] ^ 128;
}

// | scale | nibbles |
void read_q4_0(const uint8_t* data, int block, ColumnRun& run) {
  run.halves[block] = read<uint16_t>(data);
  read_nibbles(data + 2, run.codes[block]);
}

// | scale | 32 fifth bits | nibbles |
void read_q5_0(const uint8_t* data, int block, ColumnRun& run) {
  run.halves[block] = read<uint16_t>(data);
  read_nibbles(data + 6, run.codes[block]);
  const uint32_t fifths = read<uint32_t>(data + 2);
  for (int i = 0; i < kBlockDepth; i += 4) {
    const uint32_t spread = (fifths >> i & 15) * 0x00204081 & 0x01010101;  // bit n to byte n
    const uint32_t codes = read<uint32_t>(run.codes[block] + i) | spread << 4;
    std::memcpy(run.codes[block] + i, &codes, sizeof codes);
  }
}

// | two units | 8 scales and 8 minimums of 6 bits | fifth bits, if any | nibbles |
template <bool kFifthBits>
void read_q4_k_or_q5_k(const uint8_t* __restrict data, int, ColumnRun& run) {
  std::memcpy(run.units, data, sizeof run.units);
  const uint8_t *subs = data + 4, *fifths = subs + 12, *nibbles = fifths + (kFifthBits ? 32 : 0);
  for (int block = 0; block < 4; block++)
    for (int which = 0; which < 2; which++) {
      const uint8_t byte = subs[4 * which + block];
      run.subs[block][which] = byte & 63;
      run.subs[4 + block][which] = (subs[8 + block] >> 4 * which & 15) | byte >> 6 << 4;
    }
#pragma GCC unroll 8
  for (int block = 0; block < kRunBlocks; block++)
    for (int i = 0; i < kBlockDepth; i++)
      run.codes[block][i] = (nibbles[block / 2 * kBlockDepth + i] >> block % 2 * 4 & 15) |
                            (kFifthBits ? (fifths[i] >> block & 1) << 4 : 0);
}

// | nibbles | fifth and sixth bits | 16 signed scales | unit |
void read_q6_k(const uint8_t* __restrict data, int, ColumnRun& run) {
  std::memcpy(run.subs, data + 192, sizeof run.subs);
  run.units[0] = read<uint16_t>(data + 208);
#pragma GCC unroll 8
  for (int block = 0; block < kRunBlocks; block++) {
    const uint8_t* nibbles = data + (block / 4 * 2 + block % 2) * kBlockDepth;
    const uint8_t* tops = data + 128 + block / 4 * kBlockDepth;
    for (int i = 0; i < kBlockDepth; i++)
      run.codes[block][i] = (nibbles[i] >> (block & 2) * 2 & 15) | (tops[i] >> block % 4 * 2 & 3)
                                                                       << 4;
  }
}

// | exponent | nibbles |
// Codes count halves. The two smallest scales would then be subnormal, and become 0.
void read_mxfp4(const uint8_t* data, int block, ColumnRun& run) {
  run.subs[block][0] = std::max(data[0] - 1, 0);
  read_nibbles(data + 1, run.codes[block]);
}

// Two bits of each byte, as Q2_K and Q3_K have them.
int bit_pair(const uint8_t* data, int block, int index) {
  return data[block / 4 * kBlockDepth + index] >> block % 4 * 2 & 3;
}

// | 16 scales and minimums of 4 bits | pairs of bits | two units |
void read_q2_k(const uint8_t* __restrict data, int, ColumnRun& run) {
  std::memcpy(run.subs, data, sizeof run.subs);
  std::memcpy(run.units, data + 80, sizeof run.units);
  for (int block = 0; block < kRunBlocks; block++)
    for (int i = 0; i < kBlockDepth; i++) run.codes[block][i] = bit_pair(data + 16, block, i);
}

// | third bits | pairs of bits | 16 scales of 6 bits | unit |
void read_q3_k(const uint8_t* __restrict data, int, ColumnRun& run) {
  const uint8_t* subs = data + 96;
  run.units[0] = read<uint16_t>(data + 108);
  for (int n = 0; n < 2 * kRunBlocks; n++)
    run.subs[n / 2][n % 2] =
        ((subs[n % 8] >> n / 8 * 4 & 15) | (subs[8 + n % 4] >> n / 4 * 2 & 3) << 4) - 32;
  for (int block = 0; block < kRunBlocks; block++)
    for (int i = 0; i < kBlockDepth; i++)
      run.codes[block][i] = bit_pair(data + 32, block, i) | (data[i] >> block & 1) << 2;
}

// | unit | the high bits of 8 scales | their low bits | nibbles |
void read_iq4_xs(const uint8_t* data, int, ColumnRun& run) {
  run.units[0] = read<uint16_t>(data);
  for (int block = 0; block < kRunBlocks; block++) {
    const int high = read<uint16_t>(data + 2) >> 2 * block & 3;
    run.subs[block][0] = ((data[4 + block / 2] >> block % 2 * 4 & 15) | high << 4) - 32;
    read_nibbles(data + 8 + block * kHalfBlock, run.codes[block]);
  }
}

// | 4 scales | for each, 8 bytes of nibbles |
void read_nvfp4(const uint8_t* __restrict data, int block, ColumnRun& run) {
  for (int group = 0; group < 4; group++) {
    const uint8_t scale = data[group] & 0x7F, *nibbles = data + 4 + 8 * group;
    run.subs[block + group / 2][group % 2] =
        scale == 0x7F ? 0 : scale;  // its NaN, as llama.cpp has it
    uint8_t* codes = run.codes[block + group / 2] + group % 2 * kHalfBlock;
    for (int i = 0; i < 8; i++) codes[i] = nibbles[i] & 15, codes[8 + i] = nibbles[i] >> 4;
  }
}

// | scale | zero | nibbles |
void read_int4(const uint8_t* data, int block, ColumnRun& run) {
  run.halves[block] = read<uint16_t>(data);
  run.subs[block][0] = kInt4.zero - data[2];
  read_nibbles(data + 3, run.codes[block]);
}

constexpr GgufType kTypes[] = {
    {"Q8_0", 32, 34, kQ8_0, read_q8_0},
    {"Q4_0", 32, 18, kQ4_0, read_q4_0},
    {"Q5_0", 32, 22, kQ5_0, read_q5_0},
    {"Q4_K", 256, 144, kQ4_K, read_q4_k_or_q5_k<false>},
    {"Q5_K", 256, 176, kQ5_K, read_q4_k_or_q5_k<true>},
    {"Q6_K", 256, 210, kQ6_K, read_q6_k},
    {"MXFP4", 32, 17, kMxfp4, read_mxfp4},
    {"Q2_K", 256, 84, kQ2_K, read_q2_k},
    {"Q3_K", 256, 110, kQ3_K, read_q3_k},
    {"IQ4_NL", 32, 18, kIq4Nl, read_q4_0},
    {"IQ4_XS", 256, 136, kIq4Xs, read_iq4_xs},
    {"NVFP4", 64, 36, kNvfp4, read_nvfp4},
    {"INT4", 32, 19, kInt4, read_int4},
};

// For x >= 0. What is too large, or NaN, becomes infinity.
uint16_t half_above(float x) {
  return std::min((std::bit_cast<uint32_t>(x * 0x1p-112f) + 0x1FFF) >> 13, 0x7C00u);
}

}  // namespace

const GgufType& gguf_type(const std::string& name) {
  for (const GgufType& type : kTypes)
    if (type.name == name) return type;
  throw std::invalid_argument("no kernel multiplies " + name);
}

void quantize_block(const float* __restrict values, int block, ColumnRun& run) {
  int32_t largest = 0;  // compared as integers, among which NaN is the largest
  for (int i = 0; i < kBlockDepth; i++)
    largest = std::max(largest, std::bit_cast<int32_t>(values[i]) & 0x7FFFFFFF);
  run.halves[block] = half_above(std::bit_cast<float>(largest) / 127);
  const float factor = run.halves[block] ? 1 / from_half(run.halves[block]) : 0;
  for (int i = 0; i < kBlockDepth; i++)
    run.codes[block][i] = std::bit_cast<uint32_t>(values[i] * factor + (kRounder + 128));
}

}  // namespace stoker
