// The one function that XLA calls. operands.py prepares its arguments.
#include <new>

#include "dense.h"
#include "depthwise.h"
#ifndef JAXBLOCK_AVX512_VNNI
#include "winograd.h"
#endif

namespace jaxblock {
namespace {

namespace ffi = xla::ffi;

// x is (batch, *image, channels). `geometry` holds the fields of three axes.
ffi::Error convolve(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::AnyBuffer w,
                    ffi::RemainingArgs rest, ffi::Result<ffi::AnyBuffer> result,
                    ffi::Span<const int64_t> geometry, int64_t groups, int64_t formula,
                    bool is_depthwise, bool is_plain, bool has_w_zero_point) try {
  auto parameter = [&](size_t i) {
    const ffi::AnyBuffer buffer = rest.get<ffi::AnyBuffer>(i).value();
    return Parameter{static_cast<const int32_t*>(buffer.untyped_data()),
                     static_cast<int64_t>(buffer.element_count())};
  };
  const int8_t pad_value = parameter(0).values[0];
  Parameters parameters{parameter(1), parameter(2), parameter(3), parameter(4), parameter(5), {}};
  for (size_t i = 6; i < rest.size(); ++i) parameters.scaling.push_back(parameter(i));

  const auto axes = load<std::array<Axis, 3>>(geometry.begin());
  const int64_t features = result->dimensions().back(), channels = x.dimensions().back();
  const int64_t batch =
      result->element_count() / (axes[0].out * axes[1].out * axes[2].out * features);
  auto windows = [&](std::array<Axis, 3> axes) {
    return Windows(x.typed_data<int8_t>(), batch, axes, channels, pad_value);
  };
  const ffi::DataType type = result->element_type();
  const Output output(result->untyped_data(), ffi::ByteWidth(type), type == ffi::U8, features,
                      Formula(formula), parameters);

  const Weights weights{w.typed_data<int8_t>(), groups, is_plain, has_w_zero_point};
  if (is_depthwise) depthwise(pool, windows(axes), weights.values, output);
#ifndef JAXBLOCK_AVX512_VNNI
  else if (Winograd::suits(axes, batch, channels, weights))
    Winograd(windows(Winograd::window_axes(axes)), axes, weights.values, output).run(pool);
#endif
  else
    Dense(windows(axes), weights, output).run(pool);
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxblock's CPU kernel is out of memory");
}

}  // namespace
}  // namespace jaxblock

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxblock_convolve, jaxblock::convolve,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Attr<xla::ffi::Span<const int64_t>>("geometry")
                                  .Attr<int64_t>("groups")
                                  .Attr<int64_t>("formula")
                                  .Attr<bool>("is_depthwise")
                                  .Attr<bool>("is_plain")
                                  .Attr<bool>("has_w_zero_point"));
#pragma GCC visibility pop
