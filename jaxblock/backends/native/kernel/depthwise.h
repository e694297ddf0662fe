// Depthwise convolution, read straight from the image: a chunk of channels and two taps at a time.
// Weights are (vectors, taps, kLanes, kDepth), as any others with one input channel.
#pragma once

#include <utility>

#include "output.h"
#include "parallel.h"
#include "weights.h"
#include "windows.h"

namespace jaxblock {

constexpr int kDepthwiseRows = 128;
// Threads then keep to whole cache lines of the result.
constexpr int kPanelChannels = 128;
// A depthwise product takes about as long as this many in a matmul.
constexpr int64_t kDepthwiseCost = 8;

// A chunk's weights less their zero point, by pairs of taps. An odd last tap is paired with zero.
inline void pair_weights(const int8_t* weights, int64_t taps, const Columns& low,
                         const Columns& high, Halves* pairs) {
  auto of_tap = [&](const Columns& c, int64_t tap) {
    if (tap == taps) return Ints{};
    // Each lane's one weight is in its low byte.
    const Ints w = load_weights(weights + c.first * taps * kDepth + tap * kStep) << 24 >> 24;
    return w - c.w_zero_point;
  };
  for (int64_t tap = 0; tap < taps; tap += 2) {
    auto pair = [&](const Columns& c) {
      return (of_tap(c, tap) & 0xFFFF) | of_tap(c, tap + 1) << 16;
    };
    pairs[tap / 2] = as_interleaved({pair(low), pair(high)});
  }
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
  const int64_t taps = windows.offsets.size(), count = windows.count, channels = windows.channels;
  const auto convolve = taps == 9 ? convolve_chunk<9> : convolve_chunk<0>;
  const int64_t threads = threads_for(pool, count * channels * taps * kDepthwiseCost);
  const int64_t block_rows = even_size(count, kDepthwiseRows, 4);

  // A thread's own memory, and which block it holds.
  struct Scratch {
    Runs runs;
    std::unique_ptr<Halves[]> pairs;
    int64_t first = -1;
  };
  std::vector<Scratch> scratches;
  for (int64_t thread = 0; thread < threads; ++thread)
    scratches.push_back(
        {Runs(block_rows, taps), std::unique_ptr<Halves[]>(new Halves[taps / 2 + 1])});

  auto solve = [&](int64_t thread, int64_t block, int64_t panel) {
    Scratch& s = scratches[thread];
    const int64_t first = block * block_rows, rows = std::min(block_rows, count - first);
    if (std::exchange(s.first, first) != first) windows.find_runs(first, rows, s.runs);
    const int64_t end = std::min(channels, (panel + 1) * kPanelChannels);
    for (int64_t channel = panel * kPanelChannels; channel < end; channel += kChunk) {
      const bool has_high = channel + kLanes < end;
      const Columns low = output.columns(channel, end);
      const Columns high = output.columns(has_high ? channel + kLanes : channel, end);
      Ints acc[2 * kDepthwiseRows];
      pair_weights(weights, taps, low, high, s.pairs.get());
      convolve(s.runs, windows.step, channel, s.pairs.get(), taps, low, high, acc);
      output.write(low, acc, first, rows);
      if (has_high) output.write(high, acc + kDepthwiseRows, first, rows);
    }
  };
  for_each_panel(pool, threads, ceil_div(count, block_rows), ceil_div(channels, kPanelChannels),
                 solve);
}

}  // namespace jaxblock
