// The innermost loop: staged rows times packed weights, a tile of registers at a time.
#pragma once

#include "weights.h"

namespace jaxblock {

// Six rows of kTileVectors accumulators leave just enough registers for the operands.
constexpr int kTileRows = 6;

template <typename Weight>
struct Product {
  const Staged* x;
  int64_t pitch;
  const Weight* w;  // (vectors, steps, kLanes, kDepth)
  int64_t steps;
  const Ints* bias;
};

template <int Rows, int Vectors, typename Weight>
__attribute__((noinline)) void multiply_rows(Product<Weight> p, Ints* acc, int64_t acc_pitch,
                                             int64_t rows) {
  for (; rows >= Rows; rows -= Rows, p.x += Rows * p.pitch, acc += Rows) {
    Ints sums[Vectors][Rows];
#pragma GCC unroll 24
    for (int i = 0; i < Vectors * Rows; ++i) sums[i / Rows][i % Rows] = p.bias[i / Rows];
#pragma GCC unroll 2
    for (int64_t step = 0; step < p.steps; ++step) {
      Ints w[Vectors];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) w[v] = load_weights(p.w + (v * p.steps + step) * kStep);
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        const Ints x = Ints{} + load<int32_t>(p.x + r * p.pitch + step * kDepth);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) sums[v][r] = dot(sums[v][r], x, w[v]);
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < Vectors * Rows; ++i)
      acc[i / Rows * acc_pitch + i % Rows] = sums[i / Rows][i % Rows];
  }
  if constexpr (Rows > 1)
    if (rows) multiply_rows<Rows / 2, Vectors>(p, acc, acc_pitch, rows);
}

// Writes acc as (vectors, acc_pitch).
template <int Vectors = kTileVectors, typename Weight>
void multiply(const Product<Weight>& p, Ints* acc, int64_t acc_pitch, int64_t rows, int vectors) {
  if (vectors == Vectors) return multiply_rows<kTileRows, Vectors>(p, acc, acc_pitch, rows);
  if constexpr (Vectors > 1) multiply<Vectors - 1>(p, acc, acc_pitch, rows, vectors);
}

}  // namespace jaxblock
