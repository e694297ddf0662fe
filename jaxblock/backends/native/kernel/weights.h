// The weights of a matmul or convolution, as (groups, vectors, steps, kLanes, kDepth).
#pragma once

#include <algorithm>

#include "simd.h"

namespace jaxblock {

// How many weights one instruction takes.
constexpr int kStep = kLanes * kDepth;
// One cache line of each row of plain weights.
constexpr int kStripFeatures = 64, kStripVectors = kStripFeatures / kLanes;

struct Weights {
  const int8_t* values;
  int64_t groups;
  bool is_plain;  // One group as (depth, features), to be packed a strip at a time.
  bool has_zero_point;
};

// Packs the first `count` features of `depth` rows. Nothing has corrected these weights' bias for
// kStagedOffset, so `corrections` gets what that adds to each sum.
inline void pack_strip(const int8_t* from, int64_t pitch, int64_t depth, int64_t count, int8_t* to,
                       Ints* corrections) {
  const int64_t steps = ceil_div(depth, kDepth);
  std::fill_n(corrections, kStripVectors, Ints{});
  for (int64_t step = 0; step < steps; ++step) {
    int8_t rows[kDepth][kStripFeatures] = {}, mixed[kStripFeatures * kDepth];
    for (int64_t d = 0, k = step * kDepth; d < kDepth && k < depth; ++d, ++k) {
      // Rows lie too far apart for the CPU to foresee.
      __builtin_prefetch(from + std::min(k + 16, depth - 1) * pitch);
      if (count == kStripFeatures)
        std::memcpy(rows[d], from + k * pitch, kStripFeatures);
      else
        std::memcpy(rows[d], from + k * pitch, count);
    }
    for (int i = 0; i < kStripFeatures; ++i)
      for (int d = 0; d < kDepth; ++d) mixed[i * kDepth + d] = rows[d][i];
    for (int v = 0; v < kStripVectors; ++v) {
      const int8_t* w = mixed + v * kStep;
      std::memcpy(to + (v * steps + step) * kStep, w, kStep);
      if (kStagedOffset)
        corrections[v] = dot(corrections[v], Ints{} + int32_t(0x80808080), load_weights(w));
    }
  }
}

}  // namespace jaxblock
