// Depthwise convolution, read straight from the image: a chunk of channels and two taps at a time.
// Weights are (vectors, taps, kLanes, kDepth), as any others with one input channel.
#pragma once

#include <utility>

#include "chunks.h"
#include "parallel.h"
#include "weights.h"
#include "windows.h"

namespace jaxblock {

// A depthwise product takes about as long as this many in a matmul.
constexpr int64_t kDepthwiseCost = 8;

// Lines of five taps are worked this many windows at a time, which share most of their pixels.
// Their sums take about half of the registers.
constexpr int kWide = kLanes == 16 ? 7 : 4;

inline bool goes_wide(const Axis& x) {
  return x.taps == 5 && x.dilation == 1 && x.stride <= 2 && 2 * x.out > kWide;
}

// The axes of the windows that the kernel reads.
inline std::array<Axis, 3> depthwise_axes(std::array<Axis, 3> axes) {
  if (Axis& x = axes[2]; goes_wide(x))
    x.taps += (kWide - 1) * x.stride, x.stride *= kWide, x.out = ceil_div(x.out, kWide);
  return axes;
}

// Which two taps each instruction takes, with -1 for none.
using Pairing = std::vector<std::array<int64_t, 2>>;

inline Pairing pair_taps(const std::array<Axis, 3>& axes) {
  const int64_t taps = axes[0].taps * axes[1].taps * axes[2].taps;
  // Of these, each but the last two is the next one, a pixel later.
  if (taps == 9) return {{0, 3}, {1, 4}, {2, 5}, {6, 7}, {-1, 8}};
  // A tap goes with the next, or with the one below it.
  const int64_t apart = goes_wide(axes[2]) ? axes[2].taps : 1;
  Pairing pairing;
  pairing.reserve(taps);
  for (int64_t first = 0; first < taps; first += 2 * apart)
    for (int64_t tap = first; tap < first + apart; ++tap)
      pairing.push_back({tap, tap + apart < taps ? tap + apart : -1});
  return pairing;
}

// A chunk's weights less their zero point, by pairs of taps.
inline void pair_weights(const int8_t* weights, int64_t taps, const Pairing& pairing,
                         const Columns& low, const Columns& high, Halves* pairs) {
  auto of_tap = [&](const Columns& c, int64_t tap) {
    if (tap < 0) return Ints{};
    // Each lane's one weight is in its low byte.
    const Ints w = load_weights(weights + c.first * taps * kDepth + tap * kStep) << 24 >> 24;
    return w - c.w_zero_point;
  };
  for (const auto& two : pairing) {
    auto both = [&](const Columns& c) {
      return (of_tap(c, two[0]) & 0xFFFF) | of_tap(c, two[1]) << 16;
    };
    *pairs++ = as_interleaved({both(low), both(high)});
  }
}

// One chunk of channels of a block. `w` and `bias` are interleaved.
struct Chunk {
  const Windows& windows;
  const Runs& runs;
  const Axis& x;  // The filter's own last axis.
  int64_t first, channel;
  const Halves* w;
  Halves bias;
};

// Several windows of a run share their taps' pointers and weights, and hide each other's latency.
template <int Rows, typename Finish>
__attribute__((always_inline)) inline void convolve_rows(const Chunk& chunk,
                                                         const int8_t* const* starts, int64_t at,
                                                         int64_t row, const Finish& finish) {
  const int64_t taps = chunk.windows.taps, step = chunk.windows.step;
  Halves sums[Rows];
  for (Halves& sum : sums) sum = chunk.bias;
  for (int64_t tap = 0; tap < taps; tap += 2) {
    const int8_t *a = starts[tap] + at, *b = starts[std::min(tap + 1, taps - 1)] + at;
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r)
      sums[r] = dot_pairs(sums[r], interleave(widen(a + r * step), widen(b + r * step)),
                          chunk.w[tap / 2]);
  }
#pragma GCC unroll 4
  for (int r = 0; r < Rows; ++r) {
    prefetch_next_line(starts[taps - 1] + at + r * step);
    finish(row + r, sums[r]);
  }
}

// These call finish(row, interleaved sums). Their copies of it stay in registers.
template <typename Finish>
__attribute__((noinline)) void convolve_any(const Chunk chunk, const Finish& finisher) {
  constexpr int kRows = 3;
  const Finish finish = finisher;
  const int64_t taps = chunk.windows.taps, step = chunk.windows.step;
  for (int64_t run = 0, row = 0; run < chunk.runs.count; ++run) {
    const int8_t* const* starts = &chunk.runs.starts[run * taps];
    const int64_t end = row + chunk.runs.lengths[run];
    int64_t at = chunk.channel;
    for (; row + kRows <= end; row += kRows, at += kRows * step)
      convolve_rows<kRows>(chunk, starts, at, row, finish);
    for (; row < end; ++row, at += step) convolve_rows<1>(chunk, starts, at, row, finish);
  }
}

// If the window slides by one tap, it loads only its last column, until the line ends. A short line
// is mostly the starts of its runs, so a run goes on from the one before it.
template <bool Slides, typename Finish>
__attribute__((noinline)) void convolve_nine(const Chunk chunk, const Finish& finisher) {
  const Finish finish = finisher;
  const Halves w[] = {chunk.w[0], chunk.w[1], chunk.w[2], chunk.w[3], chunk.w[4]};
  const int64_t step = chunk.windows.step, width = chunk.x.out, runs = chunk.runs.count;
  const int64_t* lengths = chunk.runs.lengths.get();
  const int8_t* const* starts = chunk.runs.starts.get();
  Halves left{}, middle{}, lower{};
  Shorts last{};
  int64_t line_end = -(chunk.first % width);
  for (int64_t run = 0, row = 0; run < runs; ++run, starts += 9) {
    int64_t at = chunk.channel;
    auto load_two_columns = [&] {
      auto tap = [&](int i) { return widen(starts[i] + at); };
      left = interleave(tap(0), tap(3)), middle = interleave(tap(1), tap(4));
      last = tap(7), lower = interleave(tap(6), last);
    };
    if (Slides && row >= line_end) load_two_columns(), line_end += width;
    const int8_t *top = starts[2], *centre = starts[5], *bottom = starts[8];
    for (const int64_t end = row + lengths[run]; row < end; at += step) {
      if (!Slides) load_two_columns();
      prefetch_next_line(bottom + at);
      const Shorts corner = widen(bottom + at);
      const Halves right = interleave(widen(top + at), widen(centre + at));
      const Halves next = interleave(last, corner);
      Halves sums = dot_pairs(dot_pairs(chunk.bias, left, w[0]), middle, w[1]);
      sums = dot_pairs(dot_pairs(dot_pairs(sums, lower, w[3]), right, w[2]), next, w[4]);
      finish(row++, sums);
      left = middle, middle = right, lower = next, last = corner;
    }
  }
}

// Each window here is kWide of the filter's, of which a line's last may have fewer.
template <int Stride, typename Finish>
__attribute__((noinline)) void convolve_wide(const Chunk chunk, const Finish& finish) {
  constexpr int kTaps = 5, kColumns = kTaps + (kWide - 1) * Stride;
  const int64_t taps = chunk.windows.taps, width = chunk.x.out;
  int64_t column = chunk.first % width;
  for (int64_t run = 0, row = 0; run < chunk.runs.count; ++run)
    for (int64_t i = 0; i < chunk.runs.lengths[run]; ++i) {
      const int8_t* const* starts = &chunk.runs.starts[run * taps];
      const int64_t at = chunk.channel + i * chunk.windows.step;
      Halves sums[kWide];
#pragma GCC unroll 7
      for (int r = 0; r < kWide; ++r) sums[r] = chunk.bias;
      const Halves* w = chunk.w;
      for (int64_t upper = 0; upper < taps; upper += 2 * kColumns, w += kTaps) {
        const int64_t lower = std::min(upper + kColumns, taps - kColumns);
#pragma GCC unroll 17
        for (int c = 0; c < kColumns; ++c) {
          const Halves x = interleave(widen(starts[upper + c] + at), widen(starts[lower + c] + at));
#pragma GCC unroll 7
          for (int r = 0; r < kWide; ++r)
            if (const int tap = c - r * Stride; 0 <= tap && tap < kTaps)
              sums[r] = dot_pairs(sums[r], x, w[tap]);
        }
      }
      const int64_t count = std::min<int64_t>(kWide, width - column);
      Halves done[kWide];
#pragma GCC unroll 7
      for (int r = 0; r < kWide; ++r) done[r] = sums[r];
      for (int c = 0; c < kColumns; ++c) prefetch_next_line(starts[taps - kColumns + c] + at);
#pragma GCC unroll 1
      for (int64_t r = 0; r < count; ++r) finish(row++, done[r]);
      column = column + count < width ? column + count : 0;
    }
}

template <typename Finish>
void convolve_chunk(const Chunk& chunk, const Finish& finish) {
  const Axis& x = chunk.x;
  if (goes_wide(x))
    return x.stride == 1 ? convolve_wide<1>(chunk, finish) : convolve_wide<2>(chunk, finish);
  if (chunk.windows.taps != 9) return convolve_any(chunk, finish);
  if (x.taps == 3 && x.stride == x.dilation) return convolve_nine<true>(chunk, finish);
  convolve_nine<false>(chunk, finish);
}

// `windows` has the `depthwise_axes` of `axes`.
inline void depthwise(xla::ffi::ThreadPool& pool, const Windows& windows,
                      const std::array<Axis, 3>& axes, const int8_t* weights,
                      const Output& output) {
  const Axis& x = axes[2];
  const Pairing pairing = pair_taps(axes);
  const int64_t taps = axes[0].taps * axes[1].taps * x.taps;
  const int64_t count = windows.count, channels = windows.channels, across = windows.axes[2].out;
  const int64_t each = goes_wide(x) ? kWide : 1;
  const int64_t threads = threads_for(pool, count * each * channels * taps * kDepthwiseCost);
  const int64_t block_windows = even_size(count, kChunkRows / each, each > 1 ? 1 : 4);
  auto first_pixel = [&](int64_t window) {
    return window / across * x.out + window % across * each;
  };

  // A thread's own memory, and which block it holds.
  struct Scratch {
    Scratch(int64_t windows, int64_t taps, int64_t chunks, int64_t pairs)
        : runs(windows, taps), stages(chunks), pairs(chunks, pairs) {}

    Runs runs;
    Memo<ChunkStage> stages;
    Memo<Halves> pairs;
    int64_t block = -1;
  };
  auto scratches = for_each_thread<Scratch>(threads, block_windows, windows.taps,
                                            ceil_div(channels, kChunk), pairing.size());

  auto solve = [&](int64_t thread, int64_t block, int64_t panel, int64_t end) {
    Scratch& s = scratches[thread];
    const int64_t window = block * block_windows, next = std::min(window + block_windows, count);
    if (std::exchange(s.block, block) != block) windows.find_runs(window, next - window, s.runs);
    const int64_t first = first_pixel(window), rows = first_pixel(next) - first;
    const int64_t start = panel * kPanelChannels, stop = std::min(channels, end * kPanelChannels);
    for (int64_t channel = start; channel < stop; channel += kChunk) {
      const Halves* pairs = s.pairs.find(channel / kChunk, [&](Halves* pairs) {
        const auto [low, high] = chunk_columns(output, channel);
        pair_weights(weights, taps, pairing, low, high, pairs);
      });
      const ChunkStage& stage = find_stage(s.stages, output, channel);
      stage.write(output, channel, first, rows, [&](Halves bias, const auto& finish) {
        convolve_chunk(Chunk{windows, s.runs, x, first, channel, pairs, bias}, finish);
      });
    }
    output.complete(first, rows, start, stop);
  };
  for_each_block(pool, threads, ceil_div(count, block_windows), ceil_div(channels, kPanelChannels),
                 solve);
}

}  // namespace jaxblock
