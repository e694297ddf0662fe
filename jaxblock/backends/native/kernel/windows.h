// Where each output pixel's filter taps land in the image.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "simd.h"

namespace jaxblock {

// Output p reads the pixels p * stride + tap * dilation - before.
struct Axis {
  int64_t size, taps, stride, dilation, before, out;

  bool holds(int64_t pixel) const { return uint64_t(pixel) < uint64_t(size); }
  bool holds_window(int64_t start) const { return 0 <= start && start + reach() < size; }
  int64_t reach() const { return (taps - 1) * dilation; }
};

// Consecutive windows, in runs within which each tap moves on by a constant step.
struct alignas(64) Runs {  // Each thread writes its own.
  Runs(int64_t most, int64_t taps)
      : lengths(new int64_t[most]), starts(new const int8_t*[most * taps]) {}

  int64_t count = 0;
  std::unique_ptr<int64_t[]> lengths;
  std::unique_ptr<const int8_t*[]> starts;  // (runs, taps)
};

// Every pointer that it gives may be read for a pixel's channels and one chunk beyond.
class Windows {
 public:
  Windows(const int8_t* image, int64_t batch, std::array<Axis, 3> axes, int64_t channels,
          int8_t pad_value)
      : axes(axes),
        channels(channels),
        step(axes[2].stride * channels),
        count(batch * axes[0].out * axes[1].out * axes[2].out),
        image_(image),
        padding_(channels + kChunk, pad_value) {
    const auto& [z, y, x] = axes;
    for (int64_t i = 0; i < z.taps; ++i)
      for (int64_t j = 0; j < y.taps; ++j)
        for (int64_t k = 0; k < x.taps; ++k)
          offsets.push_back(offset(0, i * z.dilation, j * y.dilation, k * x.dilation));
    const int64_t bytes = offset(batch, 0, 0, 0);
    tail_start_ = std::max<int64_t>(0, bytes - channels - kChunk);
    tail_.assign(image + tail_start_, image + bytes);
    tail_.resize(tail_.size() + kChunk);
  }

  // Goes through `rows` output pixels. A run of windows that lie inside the image, `step` bytes
  // apart, is one call of whole(row, count, pointer). Any other gets single(row, tap, pointer) for
  // each tap in order.
  template <typename Whole, typename Single>
  void visit(int64_t first, int64_t rows, Whole whole, Single single) const {
    const auto [z, y, x] = axes;
    const int64_t last_whole = tail_start_ - offsets.back();
    for (int64_t row = 0; row < rows;) {
      const int64_t line = (first + row) / x.out, column = (first + row) % x.out;
      const int64_t n = line / y.out / z.out, end = std::min(rows, row + x.out - column);
      const int64_t z0 = line / y.out % z.out * z.stride - z.before;
      const int64_t y0 = line % y.out * y.stride - y.before;
      const bool line_inside = z.holds_window(z0) && y.holds_window(y0);
      int64_t x0 = column * x.stride - x.before, start = offset(n, z0, y0, x0);
      for (int64_t run; row < end; row += run, x0 += run * x.stride, start += run * step) {
        if (line_inside && x.holds_window(x0) && start < last_whole) {
          run = std::min({end - row, ceil_div(x.size - x.reach() - x0, x.stride),
                          ceil_div(last_whole - start, step)});
          whole(row, run, image_ + start);
          continue;
        }
        run = 1;
        for (int64_t i = 0, tap = 0; i < z.taps; ++i)
          for (int64_t j = 0; j < y.taps; ++j) {
            const bool inside = z.holds(z0 + i * z.dilation) && y.holds(y0 + j * y.dilation);
            for (int64_t k = 0; k < x.taps; ++k, ++tap) {
              const bool is_pixel = inside && x.holds(x0 + k * x.dilation);
              single(row, tap, is_pixel ? pixel(start + offsets[tap]) : padding_.data());
            }
          }
      }
    }
  }

  void find_runs(int64_t first, int64_t rows, Runs& runs) const {
    const int64_t taps = offsets.size();
    const int8_t** start = runs.starts.get();
    int64_t* length = runs.lengths.get();
    auto whole = [&](int64_t, int64_t count, const int8_t* window) {
      *length++ = count;
      for (int64_t tap = 0; tap < taps; ++tap) *start++ = window + offsets[tap];
    };
    visit(first, rows, whole, [&](int64_t, int64_t tap, const int8_t* pixel) {
      if (tap == 0) *length++ = 1;
      *start++ = pixel;
    });
    runs.count = length - runs.lengths.get();
  }

  const std::array<Axis, 3> axes;
  const int64_t channels, step, count;
  std::vector<int64_t> offsets;  // From a window's first tap to each tap, in bytes.

 private:
  int64_t offset(int64_t n, int64_t z, int64_t y, int64_t x) const {
    return (((n * axes[0].size + z) * axes[1].size + y) * axes[2].size + x) * channels;
  }

  const int8_t* pixel(int64_t at) const {
    return at < tail_start_ ? image_ + at : tail_.data() + (at - tail_start_);
  }

  const int8_t* image_;
  std::vector<int8_t> padding_;
  std::vector<int8_t> tail_;  // The image's last bytes, with room to read on.
  int64_t tail_start_;
};

}  // namespace jaxblock
