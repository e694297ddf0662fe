"""Random quantized layers, and the NumPy arithmetic that checks them."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxblock as jb

ZERO_POINT = -128  # What a layer after a ReLU has.


@dataclasses.dataclass(frozen=True)
class Layer:
    """A convolution of (batch, side, side, channels), or with no side a matmul of `batch` rows."""

    batch: int
    channels: int
    features: int
    side: int | None = None
    kernel: int = 1
    stride: int = 1
    depthwise: bool = False

    def __str__(self) -> str:
        if self.side is None:
            return f"{self.batch} x {self.features} x {self.channels}"
        return (
            f"{'depthwise ' * self.depthwise}{self.kernel}x{self.kernel}/{self.stride} on "
            f"{self.batch}x{self.side}x{self.side}x{self.channels} to {self.features}"
        )

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (self.batch, *(() if self.side is None else (self.side,) * 2), self.channels)

    @property
    def w_shape(self) -> tuple[int, ...]:
        taps = () if self.side is None else (self.kernel,) * 2
        return (*taps, self.channels // self.groups, self.features)

    @property
    def y_shape(self) -> tuple[int, ...]:
        sides = () if self.side is None else (math.ceil(self.side / self.stride),) * 2
        return (self.batch, *sides, self.features)

    @property
    def groups(self) -> int:
        return self.channels if self.depthwise else 1

    @property
    def pixels(self) -> int:
        return math.prod(self.y_shape[:-1])

    @property
    def ops(self) -> int:
        return 2 * self.pixels * math.prod(self.w_shape)

    @property
    def moved_bytes(self) -> int:
        read = self.pixels * self.channels if self.kernel == 1 else math.prod(self.x_shape)
        return read + math.prod(self.w_shape) + self.pixels * self.features

    @property
    def checked(self) -> int:
        """How much of the batch, from its end, `check` reads."""
        return 256 if self.side is None else 1

    def parameters(self, has_relu: bool = False) -> tuple[np.ndarray, np.ndarray, jb.FixedPoint]:
        """w, a bias that centres the sums, and a stage that spreads them over int8."""
        rng, features = np.random.default_rng(0), self.features
        w = np.frombuffer(rng.bytes(math.prod(self.w_shape)), np.int8).reshape(self.w_shape)
        bias = ZERO_POINT * w.reshape(-1, features).sum(0) + rng.integers(-999, 999, features)
        shift = int(math.log2(w.size // features) / 2 + 6.5) + rng.integers(-1, 2, features)
        offset = ZERO_POINT if has_relu else 3
        stage = jb.FixedPoint(rng.integers(2**30, 2**31, features), shift, offset)
        return w, bias.astype(np.int32), stage

    def draw(self) -> tuple[jax.Array, jax.Array, jax.Array, jb.FixedPoint]:
        """x and the parameters, on the device."""
        return jax.device_put((random_bytes(self.x_shape), *self.parameters()))

    def apply(self, x: Any, w: Any, bias: Any, stage: Any, **options: Any) -> jax.Array:
        common = {"bias": bias, "output": stage, **options}
        if self.side is None:
            return jb.qmatmul(x, w, a_zero_point=ZERO_POINT, **common)
        geometry: Any = {"strides": self.stride, "padding": self.kernel // 2, "groups": self.groups}
        return jb.qconv(x, w, x_zero_point=ZERO_POINT, **geometry, **common)

    def check(self, y: jax.Array, x: Any, w: Any, bias: Any, stage: Any) -> None:
        """Compares the last image, or the last 256 rows, with NumPy."""
        count = self.checked
        acc = numpy_sums(np.asarray(x[-count:]), np.asarray(w), ZERO_POINT, self.stride)
        np.testing.assert_array_equal(y[-count:], numpy_stage(acc + np.asarray(bias), stage))

    def lax_conv(self, x: jax.Array, w_ohwi: jax.Array, **options: Any) -> jax.Array:
        return jax.lax.conv_general_dilated(
            x,
            w_ohwi,
            (self.stride,) * 2,
            [(self.kernel // 2,) * 2] * 2,
            dimension_numbers=("NHWC", "OHWI", "NHWC"),
            feature_group_count=self.groups,
            **options,
        )


def random_bytes(shape: tuple[int, ...]) -> jax.Array:
    """int8, which repeats after a prime number of values so that it is quick to draw."""
    period = np.random.default_rng(1).integers(-128, 128, 1_000_003, np.int8)
    return jnp.asarray(np.resize(period, shape))


def numpy_windows(x: np.ndarray, kernel: int, stride: int, fill: int) -> np.ndarray:
    """(N, height, width, kernel, kernel, C), padded by half the kernel."""
    edge = (kernel // 2,) * 2
    x = np.pad(x, [(0, 0), edge, edge, (0, 0)], constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(x, (kernel, kernel), (1, 2))
    return np.moveaxis(windows[:, ::stride, ::stride], 3, -1)


def numpy_sums(x: np.ndarray, w: np.ndarray, zero_point: int, stride: int) -> np.ndarray:
    """A matmul or a convolution as int64. float64 holds these sums exactly."""
    rows = x.astype(np.float64) - zero_point
    if w.ndim == 4:
        rows = numpy_windows(rows, len(w), stride, 0)
    if w.shape[-2] != x.shape[-1]:
        return np.einsum("...ijc,ijc->...c", rows, w[:, :, 0]).astype(np.int64)
    return np.tensordot(rows, w.astype(np.float64), w.ndim - 1).astype(np.int64)


def numpy_stage(acc: np.ndarray, stage: Any) -> np.ndarray:
    """A `FixedPoint` with double rounding and no left shift, to int8."""
    stage = jax.tree.map(lambda p: np.asarray(p, np.int64), stage)
    high = (acc * stage.multiplier + 2**30) >> 31
    scaled = np.sign(high) * ((np.abs(high) + (1 << stage.shift >> 1)) >> stage.shift)
    return np.clip(scaled + stage.offset, -128 if stage.min is None else stage.min, 127)


def int8_dot(a: jax.Array, b_nk: jax.Array) -> jax.Array:
    return jax.lax.dot_general(a, b_nk, (((1,), (1,)), ((), ())), preferred_element_type=jnp.int32)


def resnet50(batch: int) -> list[Layer]:
    """The distinct convolutions of ResNet-50 v1.5."""
    found, channels, side = [Layer(batch, 3, 64, 224, 7, 2)], 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        found += [
            Layer(batch, channels, width, side),
            Layer(batch, width, width, side, 3, stride),
            Layer(batch, channels, 4 * width, side, 1, stride),
        ]
        channels, side = 4 * width, side // stride
        found += [
            Layer(batch, width, channels, side),
            Layer(batch, channels, width, side),
            Layer(batch, width, width, side, 3),
        ]
    return list(dict.fromkeys(found))
