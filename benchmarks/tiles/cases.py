"""What is timed: seeded random layers for the fit, and real networks' layers to judge it by."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks import layers
from benchmarks.layers import Layer


class Case(NamedTuple):
    """One kernel's work: a layer, with any others that are fused to it.

    Attributes:
        adds: Whether the layer adds a residual.
        shortcut: In a chain, the channels of the layer that makes that residual.
        following: In a chain, the features of the layer that reads the sum.
        window: The side and stride of a stencil after the layer.
        pools: Whether that is a max pool, and not a depthwise layer.
    """

    layer: Layer
    adds: bool = False
    shortcut: int = 0
    following: int = 0
    window: tuple[int, ...] = ()
    pools: bool = False

    @property
    def kernel(self) -> str:
        if self.window:
            return "conv_stencil"
        return "chain" if self.shortcut or self.following else "gemm"

    def __str__(self) -> str:
        parts: list[Any] = [str(self.layer), self.adds and "sum"]
        parts += [self.shortcut and f"shortcut from {self.shortcut}"]
        parts += [self.following and f"1x1 to {self.following}"]
        kind = "pool" if self.pools else "depthwise"
        parts += [self.window and "{0} {1}x{1}/{2}".format(kind, *self.window)]
        return ", ".join(str(part) for part in parts if part)


_WIDTHS = (16, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 240, 256, 384, 512, 672, 1024, 1536, 2048)
_SIDES = (5, 8, 10, 12, 16, 19, 20, 24, 32, 38, 40, 48, 64, 80, 96, 128)
_BATCHES = (1, 4, 16, 48, 100, 128, 160, 200, 320, 512)


def large_matmuls(count: int, seed: int) -> list[Layer]:
    """M is any number, while N and K are multiples of 128."""
    rng = np.random.default_rng(seed)
    sides = rng.integers([2048, 16, 16], [8193, 65, 65], (count, 3)) * [1, 128, 128]
    return [Layer(*each) for each in sides.tolist()]


def fitted() -> list[Case]:
    rng = np.random.default_rng(0)

    def pick(options: tuple[Any, ...]) -> Any:
        return options[rng.integers(len(options))]

    def layer(channels: int, features: int, kernel: int = 1, stride: int = 1) -> Layer:
        return Layer(pick(_BATCHES), channels, features, stride * pick(_SIDES), kernel, stride)

    def pointwise() -> Case:
        return Case(layer(pick(_WIDTHS), pick(_WIDTHS)), rng.random() < 0.35)

    def spatial() -> Case:
        widths = (32, 48, 64, 96, 128, 256, 384, 512)
        return Case(layer(pick(widths), pick(widths), pick((3, 3, 3, 1)), pick((1, 1, 2))))

    def stem() -> Case:
        return Case(layer(3, pick((16, 32, 64)), pick((3, 5, 7)), 2))

    def chain() -> Case:
        narrow, (shortcut, following) = (
            pick((32, 48, 64, 96, 128)),
            pick(((0, 1), (0, 1), (1, 1), (1, 0))),
        )
        return Case(
            layer(narrow, pick((2, 4)) * narrow), True, shortcut * narrow, following * narrow
        )

    def expansion() -> Case:
        narrow, window = pick((16, 24, 32, 40, 64, 96)), (pick((3, 3, 5)), pick((1, 1, 2)))
        return Case(layer(narrow, pick((4, 6)) * narrow), window=window)

    def filtered_stem() -> Case:
        pools = rng.random() < 0.6
        return stem()._replace(window=pick(((3, 2), (2, 2))) if pools else (3, 1), pools=pools)

    def with_few_tiles() -> Case:
        kernel, batch, side = pick((1, 3)), pick((1, 1, 2, 4)), pick(_SIDES[:6])
        channels = pick((384, 768, 1536, 3072) if kernel == 1 else (96, 192, 384, 640))
        return Case(Layer(batch, channels, pick((96, 192, 384, 640)), side, kernel))

    def narrow_spatial() -> Case:
        widths = (16, 32, 32, 64)
        return Case(layer(pick(widths), pick((*widths, 96)), pick((3, 3, 5)), pick((1, 1, 2))))

    def pooled_stem() -> Case:
        return stem()._replace(window=(3, 2), pools=True)

    counts = {pointwise: 36, spatial: 16, stem: 3, chain: 9, expansion: 12, filtered_stem: 4}
    drawn = [case for make, count in counts.items() for case in _of_fair_size(make, count)]
    drawn += [with_few_tiles() for _ in range(14)]
    counts = {narrow_spatial: 8, pooled_stem: 5}
    drawn += [case for make, count in counts.items() for case in _of_fair_size(make, count)]
    return [*map(Case, large_matmuls(12, seed=0)), *dict.fromkeys(drawn)]


def held_out() -> list[Case]:
    """Those of ResNet-50 and MobileNet v2 that take most time, and a few at batch 1."""
    resnet = [Case(layer) for layer in layers.resnet50(256)[::2]]
    resnet += [Case(Layer(256, n, 4 * n, 3584 // n), True) for n in (64, 128, 256, 512)]
    ends = (64, 64, 64), (64, 64, 0), (64, 0, 64), (64, 0, 128), (128, 0, 128)
    resnet += [Case(Layer(256, n, 4 * n, 3584 // n), True, a, b) for n, a, b in ends]
    resnet += [Case(Layer(n, 3, 64, 224, 7, 2), window=(3, 2), pools=True) for n in (256, 1)]
    resnet += [Case(Layer(1, n, n, 3584 // n, 3)) for n in (128, 256, 512)]
    resnet += [Case(Layer(1, 4 * n, n, 3584 // n)) for n in (256, 512)]
    resnet += [Case(Layer(1, 64, 256, 56), True, 0, 64)]
    blocks = (16, 112, 2), (24, 56, 1), (24, 56, 2), (32, 28, 1), (64, 14, 1), (96, 14, 1)
    mobile = [Case(Layer(256, n, 6 * n, side), window=(3, stride)) for n, side, stride in blocks]
    mobile += [Case(Layer(256, 6 * n, n, side), True) for n, side, _ in blocks[1::2]]
    mobile += [Case(Layer(256, 3, 32, 224, 3, 2), window=(3, 1)), Case(Layer(256, 24, 144, 56))]
    return [*resnet, *mobile]


def _of_fair_size(make: Callable[[], Case], count: int) -> Iterator[Case]:
    """Cases that take under half a millisecond, of which few are tiny."""
    for number in range(count):
        least = 0 if number % 6 == 5 else 2**23
        while True:
            layer = (case := make()).layer
            size = math.prod(layer.x_shape) + math.prod(layer.y_shape)
            if least <= size < 2**28 and layer.ops < 2**38:
                yield case
                break
