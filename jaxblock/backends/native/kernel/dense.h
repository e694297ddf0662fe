// Matmul and convolution. A task stages a block of patches, which stays in cache, and multiplies it
// by the weights tile by tile.
#pragma once

#include <numeric>

#include "output.h"
#include "parallel.h"
#include "tiles.h"
#include "weights.h"
#include "windows.h"

namespace jaxblock {

constexpr int kBlockRows = 96;
// Blocks are whole tiles, and whole fours of rows for the output.
constexpr int kRowMultiple = 12;
// A quarter of a small second-level cache.
constexpr int64_t kBlockBytes = 128 << 10;

// Each row overshoots by up to a chunk, which the next copy overwrites.
inline void stage_rows(Staged* to, int64_t pitch, const int8_t* from, int64_t step, int64_t rows,
                       int64_t length) {
  // Short rows make a poor inner loop.
  if (length <= 4 * kChunk) {
    for (int64_t i = 0; i < length; i += kChunk)
#pragma GCC unroll 4
      for (int64_t r = 0; r < rows; ++r) stage(to + r * pitch + i, from + r * step + i);
    return;
  }
  for (; rows; --rows, to += pitch, from += step)
    for (int64_t i = 0; i < length; i += kChunk) stage(to + i, from + i);
}

// Writes one group's patches.
__attribute__((noinline)) inline void stage_patches(const Windows& windows, int64_t first,
                                                    int64_t rows, int64_t channel, int64_t channels,
                                                    Staged* patches, int64_t pitch) {
  const Axis& x = windows.axes[2];
  const bool adjoin = channels == windows.channels && x.dilation == 1;
  const int64_t step = windows.step, spacing = x.dilation * windows.channels;
  const int8_t* padding = windows.padding();
  windows.visit(first, rows, [=](Run run, int64_t line, const int8_t* pixel) {
    Staged* to = patches + run.row * pitch + line * x.taps * channels;
    auto copy = [&](int64_t tap, int64_t taps, const int8_t* from) {
      stage_rows(to + tap * channels, pitch, from, step, run.count, taps * channels);
    };
    if (run.begin) copy(0, run.begin, padding);
    for (int64_t tap = run.begin, taps = adjoin ? run.end - tap : 1; tap < run.end; tap += taps)
      copy(tap, taps, pixel + (tap - run.begin) * spacing + channel);
    if (run.end < x.taps) copy(run.end, x.taps - run.end, padding);
  });
}

// A block is some rows of one group, and a panel some vectors of that group's features.
class Dense {
 public:
  Dense(const Windows& windows, const Weights& weights, const Output& output)
      : windows_(windows),
        weights_(weights),
        output_(output),
        channels_(windows.channels / weights.groups),
        depth_(windows.taps * channels_),
        steps_(ceil_div(depth_, kDepth)),
        features_(output.features / weights.groups),
        vectors_(ceil_div(features_, kLanes)),
        // Room to overshoot. An odd number of chunks keeps rows out of each other's cache sets.
        pitch_(((ceil_div(depth_, kChunk) + 1) | 1) * kChunk) {}

  void run(xla::ffi::ThreadPool& pool) const {
    const int64_t count = windows_.count, groups = weights_.groups;
    // Few rows still have to stream all the weights, which takes as long as a whole tile.
    const int64_t work = (count + kTileRows) * groups * vectors_ * kLanes * depth_;
    const int64_t threads = threads_for(pool, work), row_bytes = pitch_ * sizeof(Staged);
    // Each block packs plain weights anew.
    const int64_t fitting = weights_.is_plain ? kBlockRows : kBlockBytes / row_bytes;
    const int64_t most = std::clamp<int64_t>(fitting, 2 * kRowMultiple, kBlockRows);
    const int64_t block_rows = even_size(count, most, kRowMultiple);
    const int64_t blocks = ceil_div(count, block_rows) * groups;
    const int64_t width = weights_.is_plain ? kStripVectors : kTileVectors;

    std::vector<Scratch> scratches(threads);
    for (Scratch& scratch : scratches) {
      scratch.patches.reset(new Ints[ceil_div(block_rows * row_bytes, sizeof(Ints))]);
      if (weights_.is_plain) scratch.strip.reset(new int8_t[kStripVectors * steps_ * kStep]);
    }
    auto solve = [&](int64_t thread, int64_t block, int64_t panel) {
      const int64_t first = block / groups * block_rows;
      stage_block(scratches[thread], first, std::min(block_rows, count - first), block % groups);
      solve_panel(scratches[thread], panel * width, std::min(width, vectors_ - panel * width));
    };
    for_each_panel(pool, threads, blocks, ceil_div(vectors_, width), solve);
  }

 private:
  // A thread's own memory, and which block it holds.
  struct Scratch {
    std::unique_ptr<Ints[]> patches;
    std::unique_ptr<int8_t[]> strip;
    int32_t patch_sums[kBlockRows];
    int64_t first = -1, rows, group;

    Staged* staged() const { return reinterpret_cast<Staged*>(patches.get()); }
  };

  void stage_block(Scratch& s, int64_t first, int64_t rows, int64_t group) const {
    if (s.first == first && s.group == group) return;
    s.first = first, s.rows = rows, s.group = group;
    stage_patches(windows_, first, rows, group * channels_, channels_, s.staged(), pitch_);
    for (int64_t r = 0; weights_.has_zero_point && r < rows; ++r) {
      const Staged* patch = s.staged() + r * pitch_;
      s.patch_sums[r] = std::accumulate(patch, patch + depth_, int32_t(-kStagedOffset * depth_));
    }
  }

  // The staged block times `count` of its group's vectors of features.
  void solve_panel(Scratch& s, int64_t vector, int64_t count) const {
    const int64_t first = s.group * features_ + vector * kLanes, end = (s.group + 1) * features_;
    const int8_t* w = s.strip.get();
    Ints corrections[kStripVectors], bias[kTileVectors], acc[kTileVectors * kBlockRows];
    Columns columns[kTileVectors];
    if (weights_.is_plain)
      pack_strip(weights_.values + first, features_, depth_,
                 std::min<int64_t>(kStripFeatures, end - first), s.strip.get(), corrections);
    else
      w = weights_.values + (s.group * vectors_ + vector) * steps_ * kStep;

    for (int start = 0; start < count; start += kTileVectors) {
      const int vectors = std::min<int>(kTileVectors, count - start);
      for (int v = 0; v < vectors; ++v) {
        columns[v] = output_.columns(first + (start + v) * kLanes, end);
        bias[v] = columns[v].bias - (weights_.is_plain ? corrections[start + v] : Ints{});
      }
      const Product<int8_t> product{s.staged(), pitch_, w + start * steps_ * kStep, steps_, bias};
      Requantizer<false> chunks[kTileVectors / 2];
      bool fuses = vectors % 2 == 0 && !weights_.has_zero_point;
      for (int v = 0; fuses && v < vectors; v += 2)
        fuses = chunks[v / 2].prepare(output_, columns[v], columns[v + 1], s.first);
      if (fuses) {
        for (int v = 0; v < vectors; ++v) bias[v] += kUnsigned;
        multiply<2>(product, s.rows, vectors, Requantize{chunks});
        continue;
      }
      multiply(product, s.rows, vectors, Spill{acc, kBlockRows});
      for (int v = 0; v < vectors; ++v) {
        Ints* sums = acc + v * kBlockRows;
        for (int64_t r = 0; weights_.has_zero_point && r < s.rows; ++r)
          sums[r] -= s.patch_sums[r] * columns[v].w_zero_point;
        output_.write(columns[v], sums, s.first, s.rows);
      }
    }
  }

  const Windows& windows_;
  const Weights& weights_;
  const Output& output_;
  const int64_t channels_, depth_, steps_, features_, vectors_;  // Of one group.
  const int64_t pitch_;                                          // Between staged patches.
};

}  // namespace jaxblock
