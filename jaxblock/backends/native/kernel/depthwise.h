// Depthwise convolution, read straight from the image: a chunk of channels and two taps at a time.
// Weights are (vectors, taps, kLanes, kDepth), as any others with one input channel.
#pragma once

#include "output.h"
#include "parallel.h"
#include "weights.h"
#include "windows.h"

namespace jaxblock {

constexpr int kDepthwiseRows = 128;
// A depthwise product takes about as long as this many in a matmul.
constexpr int64_t kDepthwiseCost = 8;

// (chunks, pairs of taps): the weights less their zero point. An odd last tap is paired with zero.
inline std::vector<Halves> pair_weights(const int8_t* weights, int64_t taps,
                                        const std::vector<Columns>& columns) {
  auto of_tap = [&](size_t v, int64_t tap) {
    if (v == columns.size() || tap == taps) return Ints{};
    // Each lane's one weight is in its low byte.
    return (load_weights(weights + (v * taps + tap) * kStep) << 24 >> 24) - columns[v].w_zero_point;
  };
  auto pair = [&](size_t v, int64_t tap) {
    return (of_tap(v, tap) & 0xFFFF) | of_tap(v, tap + 1) << 16;
  };
  std::vector<Halves> paired;
  paired.reserve(ceil_div(columns.size(), 2) * ceil_div(taps, 2));
  for (size_t v = 0; v < columns.size(); v += 2)
    for (int64_t tap = 0; tap < taps; tap += 2)
      paired.push_back(as_interleaved({pair(v, tap), pair(v + 1, tap)}));
  return paired;
}

// acc is (2, kDepthwiseRows). Taps is 0 if their number is not a constant.
template <int Taps>
__attribute__((noinline)) void convolve_chunk(const Runs& runs, int64_t step, int64_t channel,
                                              const Halves* __restrict w, int64_t taps,
                                              const Columns& low, const Columns& high,
                                              Ints* __restrict acc) {
  if (Taps) taps = Taps;
  const Halves bias = as_interleaved({low.bias, high.bias});
  for (int64_t run = 0; run < runs.count; ++run) {
    const int8_t* const* __restrict starts = &runs.starts[run * taps];
    for (int64_t at = channel, left = runs.lengths[run]; left; --left, at += step, ++acc) {
      Halves sums = bias;
#pragma GCC unroll 5
      for (int64_t tap = 0; tap < taps; tap += 2) {
        const int64_t next = std::min(tap + 1, taps - 1);
        const Halves x = interleave(widen(starts[tap] + at), widen(starts[next] + at));
        sums = {dot_pairs(sums.low, x.low, w[tap / 2].low),
                dot_pairs(sums.high, x.high, w[tap / 2].high)};
      }
      sums = in_order(sums);
      acc[0] = sums.low, acc[kDepthwiseRows] = sums.high;
    }
  }
}

inline void depthwise(xla::ffi::ThreadPool& pool, const Windows& windows, const int8_t* weights,
                      const Output& output) {
  const std::vector<Columns>& columns = output.columns;
  const int64_t taps = windows.offsets.size(), count = windows.count;
  const std::vector<Halves> paired = pair_weights(weights, taps, columns);
  const auto convolve = taps == 9 ? convolve_chunk<9> : convolve_chunk<0>;
  const int64_t threads = threads_for(pool, count * windows.channels * taps * kDepthwiseCost);
  // A block's pixels are read once for each chunk, and should stay in the first-level cache.
  const int64_t most = std::clamp<int64_t>(8192 / windows.channels, 32, kDepthwiseRows);
  const int64_t block_rows = even_size(count, most, 4);
  std::vector<Runs> scratches(threads, Runs(block_rows, taps));

  in_parallel(pool, threads, ceil_div(count, block_rows), [&](int64_t thread, int64_t block) {
    const int64_t first = block * block_rows, rows = std::min(block_rows, count - first);
    windows.find_runs(first, rows, scratches[thread]);
    for (size_t v = 0; v < columns.size(); v += 2) {
      const size_t last = std::min(v + 1, columns.size() - 1);
      const Halves* w = &paired[v / 2 * ceil_div(taps, 2)];
      Ints acc[2 * kDepthwiseRows];
      convolve(scratches[thread], windows.step, v * kLanes, w, taps, columns[v], columns[last],
               acc);
      for (size_t i = v; i <= last; ++i)
        output.write(columns[i], acc + (i - v) * kDepthwiseRows, first, rows);
    }
  });
}

}  // namespace jaxblock
