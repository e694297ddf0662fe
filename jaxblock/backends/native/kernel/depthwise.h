// Depthwise convolution, read straight from the image: a chunk of channels and two taps at a time.
// Weights are (vectors, taps, kLanes, kDepth), as any others with one input channel.
#pragma once

#include "output.h"
#include "parallel.h"
#include "windows.h"

namespace jaxblock {

constexpr int kDepthwiseRows = 64;
// A depthwise product takes about as long as this many in a matmul.
constexpr int64_t kDepthwiseCost = 8;

// (chunks, pairs of taps): the weights less their zero point. An odd last tap is paired with zero.
inline std::vector<Halves> pair_weights(const int8_t* weights, int64_t taps,
                                        const std::vector<Columns>& columns) {
  auto of_tap = [&](size_t vector, int64_t tap) {
    Shorts w = {};
    for (size_t v = vector; tap < taps && v < std::min(vector + 2, columns.size()); ++v)
      for (int i = 0; i < kLanes; ++i)
        w[(v - vector) * kLanes + i] =
            weights[((v * taps + tap) * kLanes + i) * kDepth] - columns[v].w_zero_point[i];
    return w;
  };
  std::vector<Halves> paired;
  paired.reserve(ceil_div(columns.size(), 2) * ceil_div(taps, 2));
  for (size_t vector = 0; vector < columns.size(); vector += 2)
    for (int64_t tap = 0; tap < taps; tap += 2)
      paired.push_back(interleave(of_tap(vector, tap), of_tap(vector, tap + 1)));
  return paired;
}

// pixels is (taps, kDepthwiseRows), and acc (2, kDepthwiseRows). Taps is 0 if it is not constant.
template <int Taps>
__attribute__((noinline)) void convolve_chunk(const int8_t* const* pixels, int64_t channel,
                                              const Halves* __restrict w, int64_t taps,
                                              const Columns& low, const Columns& high,
                                              Ints* __restrict acc, int64_t rows) {
  if (Taps) taps = Taps;
  const Ints low_bias = low.bias, high_bias = high.bias;
  for (int64_t r = 0; r < rows; ++r) {
    auto read = [&](int64_t tap) { return widen(pixels[tap * kDepthwiseRows + r] + channel); };
    Halves sums = {};
#pragma GCC unroll 5
    for (int64_t tap = 0; tap < taps; tap += 2) {
      const Halves x = interleave(read(tap), read(std::min(tap + 1, taps - 1)));
      sums = {dot_pairs(sums.low, x.low, w[tap / 2].low),
              dot_pairs(sums.high, x.high, w[tap / 2].high)};
    }
    sums = in_order(sums);
    acc[r] = sums.low + low_bias, acc[kDepthwiseRows + r] = sums.high + high_bias;
  }
}

inline void depthwise(xla::ffi::ThreadPool& pool, const Windows& windows, const int8_t* weights,
                      const Output& output) {
  const std::vector<Columns>& columns = output.columns;
  const int64_t taps = windows.offsets.size(), step = windows.step;
  const std::vector<Halves> paired = pair_weights(weights, taps, columns);
  const auto convolve = taps == 9 ? convolve_chunk<9> : convolve_chunk<0>;
  const int64_t threads =
      threads_for(pool, windows.count * windows.channels * taps * kDepthwiseCost);
  const int64_t block_rows = windows.channels < 256 ? kDepthwiseRows : kDepthwiseRows / 2;
  std::vector<const int8_t*> scratch(threads * taps * kDepthwiseRows);

  in_parallel(
      pool, threads, ceil_div(windows.count, block_rows), [&](int64_t thread, int64_t task) {
        const int64_t first = task * block_rows, rows = std::min(block_rows, windows.count - first);
        const int8_t** pixels = &scratch[thread * taps * kDepthwiseRows];
        windows.visit(
            first, rows,
            [&](int64_t row, int64_t count, const int8_t* window) {
              for (int64_t tap = 0; tap < taps; ++tap)
                for (int64_t i = 0; i < count; ++i)
                  pixels[tap * kDepthwiseRows + row + i] = window + windows.offsets[tap] + i * step;
            },
            [=](int64_t row, int64_t tap, const int8_t* pixel) {
              pixels[tap * kDepthwiseRows + row] = pixel;
            });
        for (size_t v = 0; v < columns.size(); v += 2) {
          const size_t last = std::min(v + 1, columns.size() - 1);
          Ints acc[2 * kDepthwiseRows];
          convolve(pixels, v * kLanes, &paired[v / 2 * ceil_div(taps, 2)], taps, columns[v],
                   columns[last], acc, rows);
          for (size_t i = v; i <= last; ++i)
            output.write(columns[i], acc + (i - v) * kDepthwiseRows, first, rows);
        }
      });
}

}  // namespace jaxblock
