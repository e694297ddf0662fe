"""Layers that take and give floats, as Flax's do, and multiply in int8."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxblock.ops import operands
from jaxblock.ops.conv import qconv
from jaxblock.ops.matmul import qmatmul
from jaxblock.quantization import Dequantize, checks, choose_quantization, quantize
from jaxblock.quantization.checks import Numbers

_PAD_MODES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}


class QLayer(nnx.Module):
    """What both layers hold. Checkpoints have these five plain arrays, under these names.

    Attributes:
        int8_kernel: The weights, in Flax's order of axes. Their zero point is 0.
        int32_bias: The bias, in steps of `x_scale * w_scale`.
        w_scale: The weights' float32 scale, one per output feature.
        x_scale: The input's float32 scale.
        x_zero_point: The input's zero point, as int32.
    """

    _replaces: ClassVar[type]

    def __init__(self, layer: Any, samples: Numbers, norm: nnx.BatchNorm | None) -> None:
        if not acts_as(layer, self._replaces):
            raise TypeError(
                f"{type(self).__name__} is made from an nnx.{self._replaces.__name__}, or a "
                f"subclass that keeps its __call__, not from {type(layer).__name__}"
            )
        if stack_shape(layer):
            raise ValueError(
                f"the layer is a stack of {stack_shape(layer)} layers; use quantize_model, or "
                f"nnx.vmap over {type(self).__name__}"
            )
        if not (samples := operands.array(samples)).size:
            raise ValueError("samples is empty; give some of the inputs that the layer will see")
        x_scale, x_zero_point = choose_quantization(samples.min(), samples.max())
        kernel, bias, w_scale = _integers(*_folded(layer, norm), x_scale)
        if not checks.is_traced(w_scale) and not np.isfinite(w_scale).all():
            raise ValueError("the layer's weights, bias or batch norm hold NaN or infinity")

        # They are not Params, so that an optimizer passes them by.
        self.int8_kernel = nnx.Variable(kernel)
        self.int32_bias = nnx.Variable(bias)
        self.w_scale = nnx.Variable(w_scale)
        self.x_scale = nnx.Variable(x_scale)
        self.x_zero_point = nnx.Variable(x_zero_point)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        last = layer if norm is None else norm
        self.dtype, self.param_dtype = last.dtype, last.param_dtype

    def __call__(self, inputs: Numbers) -> jax.Array:
        """Quantizes the inputs, clipping them to the samples' range, and gives a float result."""
        x = operands.array(inputs)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"the layer takes {self.in_features} features on the last axis, but the input "
                f"has shape {x.shape}"
            )
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.dtype(self.dtype or jnp.result_type(x, self.param_dtype))
        x_scale, zero_point = self.x_scale[...], self.x_zero_point[...]
        rounded_to = dtype if dtype.name in checks.FLOAT_DTYPES else jnp.float32
        stage = Dequantize(self.w_scale[...], x_scale, dtype=rounded_to)
        q = quantize(x, x_scale, zero_point)
        return self._contract(q, zero_point, bias=self.int32_bias[...], output=stage).astype(dtype)

    def _contract(self, q: jax.Array, zero_point: jax.Array, **terms: Any) -> jax.Array:
        raise NotImplementedError


class QLinear(QLayer):
    """A trained `nnx.Linear` in int8.

    Args:
        layer: The trained layer, which is left as it is.
        samples: Inputs of this layer. Only the least and the greatest value matter.
        norm: A batch norm that follows the layer, whose running averages are folded in.
    """

    _replaces = nnx.Linear

    def __init__(
        self, layer: nnx.Linear, samples: Numbers, *, norm: nnx.BatchNorm | None = None
    ) -> None:
        super().__init__(layer, samples, norm)

    def _contract(self, q: jax.Array, zero_point: jax.Array, **terms: Any) -> jax.Array:
        return qmatmul(q, self.int8_kernel[...], a_zero_point=zero_point, **terms)


class QConv(QLayer):
    """A trained `nnx.Conv` of 1 to 3 spatial axes in int8. The arguments are `QLinear`'s."""

    _replaces = nnx.Conv

    def __init__(
        self, layer: nnx.Conv, samples: Numbers, *, norm: nnx.BatchNorm | None = None
    ) -> None:
        super().__init__(layer, samples, norm)
        self.kernel_size = tuple(layer.kernel_size)
        if not 1 <= (rank := len(self.kernel_size)) <= 3:
            raise ValueError(f"QConv takes 1 to 3 spatial axes, not a kernel of {self.kernel_size}")
        self.strides, self.input_dilation, self.kernel_dilation = (
            tuple(operands.positive_per_axis(name, getattr(layer, name) or 1, rank))
            for name in ("strides", "input_dilation", "kernel_dilation")
        )
        self.feature_group_count = layer.feature_group_count
        padding: Any = layer.padding
        if not isinstance(padding, str):
            per_axis = padding if np.iterable(padding) else [padding] * rank
            padding = tuple(tuple(np.broadcast_to(edges, 2).tolist()) for edges in per_axis)
        self.padding = padding

    def _contract(self, q: jax.Array, zero_point: jax.Array, **terms: Any) -> jax.Array:
        rank = len(self.kernel_size)
        if q.ndim <= rank:
            raise ValueError(
                f"the layer takes (*batch, *spatial, C) with {rank} spatial axes, but the input "
                f"has shape {q.shape}"
            )
        batch = q.shape[: -rank - 1]
        q = q if len(batch) == 1 else lax.collapse(q[None], 0, len(batch) + 1)
        q, padding = self._padded(q, zero_point)
        y = qconv(
            q,
            self.int8_kernel[...],
            strides=self.strides,
            padding=padding,
            dilation=self.kernel_dilation,
            groups=self.feature_group_count,
            x_zero_point=zero_point,
            **terms,
        )
        return y.reshape(*batch, *y.shape[1:])

    def _padded(self, q: jax.Array, zero_point: jax.Array) -> tuple[jax.Array, operands.Padding]:
        """Does the padding that `qconv` cannot, and gives what is left for it."""
        gaps = [(k - 1) * d for k, d in zip(self.kernel_size, self.kernel_dilation, strict=True)]
        if self.padding in _PAD_MODES:
            widths = [(0, 0), *((gap // 2, gap - gap // 2) for gap in gaps), (0, 0)]
            return jnp.pad(q, widths, _PAD_MODES[self.padding]), 0
        edges = self.padding
        if edges == "CAUSAL":
            edges = [(gap, 0) for gap in gaps]
        elif isinstance(edges, str):
            edges = lax.padtype_to_pads(q.shape[1:-1], [g + 1 for g in gaps], self.strides, edges)
        if max(self.input_dilation) == 1 and np.min(edges) >= 0:
            return q, edges
        spatial = [(a, b, d - 1) for (a, b), d in zip(edges, self.input_dilation, strict=True)]
        return lax.pad(q, zero_point.astype(q.dtype), [(0, 0, 0), *spatial, (0, 0, 0)]), 0


def acts_as(module: Any, kind: type) -> bool:
    """Whether the module computes what `kind` does. A subclass may add to it, as LoRA's does."""
    return isinstance(module, kind) and type(module).__call__ is kind.__call__


def stack_shape(layer: nnx.Linear | nnx.Conv) -> tuple[int, ...]:
    """The leading axes that `nnx.vmap` gave to a stack of layers."""
    spatial = len(layer.kernel_size) if isinstance(layer, nnx.Conv) else 0
    return layer.kernel.shape[: -spatial - 2]


def check_norm(layer: nnx.Linear | nnx.Conv, norm: Any) -> None:
    if not acts_as(norm, nnx.BatchNorm):
        raise TypeError(
            f"only an nnx.BatchNorm, whose statistics are fixed, folds; got {type(norm).__name__}"
        )
    last = len(layer.kernel_size) + 1 if isinstance(layer, nnx.Conv) else 1
    if norm.axis not in (-1, last) or norm.num_features != layer.out_features:
        raise ValueError(
            f"the layer gives {layer.out_features} features on axis -1, but the batch norm takes "
            f"{norm.num_features} on axis {norm.axis}"
        )


def _folded(layer: Any, norm: nnx.BatchNorm | None) -> tuple[jax.Array, jax.Array]:
    """The float32 kernel and bias of `norm(layer(x))`."""

    def read(value: Any, default: float) -> jax.Array:
        return jnp.asarray(default if value is None else value[...], jnp.float32)

    kernel = read(layer.kernel, 0) * read(getattr(layer, "mask", None), 1)
    bias = jnp.broadcast_to(read(layer.bias, 0), (layer.out_features,))
    if norm is None:
        return kernel, bias
    check_norm(layer, norm)
    gain = read(norm.scale, 1) / jnp.sqrt(read(norm.var, 1) + np.float32(norm.epsilon))
    bias = (bias - read(norm.mean, 0)) * gain + read(norm.bias, 0)
    return kernel * lax.broadcast_to_rank(gain, kernel.ndim), bias


@jax.jit
def _integers(
    kernel: jax.Array, bias: jax.Array, x_scale: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The int8 kernel, the int32 bias, and the kernel's scales: NaN where a value is not finite."""
    reach = jnp.abs(kernel).reshape(-1, len(bias)).max(axis=0)
    # Batch norm leaves some features next to no weights; their bias must still fit int32.
    reach = jnp.maximum(reach, jnp.abs(bias) * (127 / 2**30) / x_scale)
    # Devices flush the smallest floats to zero, so the product of the scales stays clear of them.
    reach = jnp.maximum(reach, 2.0**-100 / x_scale)
    w_scale, _ = choose_quantization(-reach, reach, symmetric=True)
    steps = quantize(bias, x_scale * w_scale, dtype=jnp.int32)
    is_finite = jnp.isfinite(kernel).all() & jnp.isfinite(bias)
    return quantize(kernel, w_scale), steps, jnp.where(is_finite, w_scale, jnp.nan)
