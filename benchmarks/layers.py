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

    def __str__(self) -> str:
        if self.side is None:
            return f"{self.batch} x {self.features} x {self.channels}"
        return (
            f"{self.kernel}x{self.kernel}/{self.stride} on "
            f"{self.batch}x{self.side}x{self.side}x{self.channels} to {self.features}"
        )

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (self.batch, *(() if self.side is None else (self.side,) * 2), self.channels)

    @property
    def w_shape(self) -> tuple[int, ...]:
        return (*(() if self.side is None else (self.kernel,) * 2), self.channels, self.features)

    @property
    def pixels(self) -> int:
        return self.batch * math.ceil((self.side or 1) / self.stride) ** 2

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

    def draw(self) -> tuple[jax.Array, jax.Array, jax.Array, jb.FixedPoint]:
        """x, w, a bias that centres the sums, and a stage that spreads them over int8."""
        rng = np.random.default_rng(0)
        x, w = (
            np.frombuffer(rng.bytes(math.prod(shape)), np.int8).reshape(shape)
            for shape in (self.x_shape, self.w_shape)
        )
        bias = ZERO_POINT * w.reshape(-1, self.features).sum(0) + rng.integers(
            -999, 999, self.features
        )
        shift = int(math.log2(w.size // self.features) / 2 + 6.5) + rng.integers(
            -1, 2, self.features
        )
        stage = jb.FixedPoint(rng.integers(2**30, 2**31, self.features), shift, 3)
        return jax.device_put((x, w, bias.astype(np.int32), stage))

    def apply(self, x: Any, w: Any, bias: Any, stage: Any, backend: str = "auto") -> jax.Array:
        common = {"bias": bias, "output": stage, "backend": backend}
        if self.side is None:
            return jb.qmatmul(x, w, a_zero_point=ZERO_POINT, **common)
        geometry: Any = {"strides": self.stride, "padding": self.kernel // 2}
        return jb.qconv(x, w, x_zero_point=ZERO_POINT, **geometry, **common)

    def check(self, y: jax.Array, x: Any, w: Any, bias: Any, stage: jb.FixedPoint) -> None:
        """Compares the last image, or the last 256 rows, with NumPy."""
        count = self.checked
        rows = np.asarray(x[-count:], np.float64) - ZERO_POINT
        if self.side is not None:
            edge = (self.kernel // 2,) * 2
            rows = np.pad(rows, [(0, 0), edge, edge, (0, 0)])
            rows = np.lib.stride_tricks.sliding_window_view(rows, (self.kernel,) * 2, (1, 2))
            rows = np.moveaxis(rows[:, :: self.stride, :: self.stride], 3, -1)
        # float64 holds these sums exactly.
        acc = np.tensordot(rows, np.asarray(w, np.float64), w.ndim - 1).astype(np.int64)
        multiplier, shift = np.asarray(stage.multiplier), np.asarray(stage.shift)
        high = ((acc + np.asarray(bias)) * multiplier + 2**30) >> 31
        scaled = np.sign(high) * ((np.abs(high) + (1 << (shift - 1))) >> shift)
        np.testing.assert_array_equal(y[-count:], np.clip(scaled + int(stage.offset), -128, 127))

    def lax_conv(self, x: jax.Array, w_ohwi: jax.Array, **options: Any) -> jax.Array:
        return jax.lax.conv_general_dilated(
            x,
            w_ohwi,
            (self.stride,) * 2,
            [(self.kernel // 2,) * 2] * 2,
            dimension_numbers=("NHWC", "OHWI", "NHWC"),
            **options,
        )


def int8_dot(a: jax.Array, b_nk: jax.Array) -> jax.Array:
    return jax.lax.dot_general(a, b_nk, (((1,), (1,)), ((), ())), preferred_element_type=jnp.int32)
