"""Other problems with the same result, for layers whose rows are too short for the implicit GEMM.

*Widening* computes several neighbouring output pixels as one pixel with that many times the
features. The filter becomes longer and mostly zeros: block-diagonal, for a matmul. The result is
the same bytes, so the next layer needs no padded layout.

*Unfolding* first gathers the stretch of each image row that a widened pixel reads, which gives a
network's three-channel stem rows that can be copied 16 bytes at a time. That is a pass of its
own, unless the form *slides*: a kernel for such forms gathers those stretches into its registers.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.geometry import Axis, Geometry
from pallas_kernels.gpu.tiles import ALIGNMENT, BYTES_PER_CYCLE, LAUNCH_CYCLES, Card, Gemm
from pallas_kernels.patches import Patches

_MOST_CHANNELS = 256  # Rows this long gain nothing from another form.
SLIDING_DEPTH = 64  # A sliding form's channels are a multiple of this.
# These settings can be had only where the tiles suit the count of multiprocessors. Each is given
# with the value that turns it off.
_SPREADING = {"splits": 1, "thins": 0}


@dataclasses.dataclass(frozen=True)
class Form:
    """How a layer is put to the kernel. None changes the result.

    Attributes:
        pixels: How many output pixels are computed as one.
        rows: How many image rows unfolding puts side by side, or 0 for no unfolding.
        planes: How many int8 filters add up to the weights less their zero point: the weights, and
            one or two that hold only the zero point. With 1, the kernel multiplies any zero point
            by each patch's sum, which only the plain form has.
        slides: Whether the kernel unfolds the image by itself.
    """

    pixels: int = 1
    rows: int = 0
    planes: int = 1
    slides: bool = False


class Choice(NamedTuple):
    form: Form
    tiles: Any

    @property
    def settings(self) -> dict[str, int]:
        """What tells it from the other choices, by the names that callers use."""
        form = {"widened": self.form.pixels, "unfolded": self.form.rows, "planes": self.form.planes}
        return self.tiles.settings | form | {"sliding": self.form.slides}


@functools.cache
def choose(
    layer: Gemm, planes: int, may_widen: bool, card: Card, wanted: Sequence[tuple[str, int]] = ()
) -> Choice:
    """The choice with the fewest modelled cycles, of those that have the `wanted` settings.

    `planes` is what a `Form` would need.
    """
    return first_with(wanted, ranked(layer, planes, may_widen, card))


def first_with(wanted: Sequence[tuple[str, int]], choices: Sequence[Choice]) -> Choice:
    names = {name: None for choice in choices for name in choice.settings} if wanted else {}
    for place, (name, value) in enumerate(wanted):
        if name not in names:
            raise ValueError(f"tiles has no setting {name!r}; there are {', '.join(names)}")
        each = [(choice, choice.settings.get(name, _SPREADING.get(name))) for choice in choices]
        if not (choices := [choice for choice, own in each if own == value]):
            values = sorted({int(own) for _, own in each if own is not None})
            given = f" with {dict(wanted[:place])}" if place else ""
            allows = f"allows {values}" if values else "has no such setting"
            hint = "; that depends on the batch, and on any vmap" * (name in _SPREADING)
            raise ValueError(f"tiles has {name}={value}, but this layer{given} {allows}{hint}")
    return choices[0]


def needs_cores(wanted: Sequence[tuple[str, int]]) -> bool:
    """Whether a card's multiprocessors decide if these settings can be had."""
    off = _SPREADING | {"resident": 0}
    return any(value != off.get(name, value) for name, value in wanted)


def ranked(layer: Gemm, planes: int, may_widen: bool, card: Card) -> list[Choice]:
    """Every choice, the most promising first."""
    each = costs(layer, planes, may_widen, card)
    return sorted(each, key=each.__getitem__)


@functools.lru_cache(maxsize=256)
def costs(layer: Gemm, planes: int, may_widen: bool, card: Card) -> dict[Choice, float]:
    """Every choice, with the modelled cycles of all the kernels that it needs."""
    found = {}
    for form in forms(layer, planes, may_widen, card):
        gemm = dataclasses.replace(problem(layer, form), sums_patches=form.planes < planes)
        extra = cycles_around(layer, form, card)
        for tiles, cycles in card.costs(gemm).items():
            found[Choice(form, tiles)] = extra + cycles
    return found


def forms(layer: Gemm, planes: int, may_widen: bool, card: Card) -> Iterator[Form]:
    """The forms that the kernel can run."""
    widths, rows = [1], [0]
    if min(layer.channels, layer.features) < _MOST_CHANNELS and may_widen:
        widths = [n for n in (1, 2, 4, 8, 16) if layer.pixels[-1] % n == 0]
    # The kernel that unfolds counts words, which may be single bytes, in 31 bits.
    padded_bytes = layer.batch * math.prod(a.padded for a in layer.geometry) * layer.channels
    may_unfold = layer.geometry and padded_bytes < 2**31
    down = (Axis(1, 1), Axis(1, 1), *layer.geometry)[-2]
    fewest = min(down.stride, down.taps) if down.dilation == 1 else 1
    if may_unfold and layer.channels < 4 * ALIGNMENT:
        rows += sorted({down.taps, fewest})
    found = [Form(n, count, planes) for n in widths for count in rows]
    if may_unfold and may_widen and len(layer.geometry) == 2 and down.dilation == 1:
        found += [Form(n, fewest, planes, slides=True) for n in widths]
    for form in [Form(), *found] if planes > 1 else found:
        if card.takes(problem(layer, form)):
            yield form


def problem(layer: Gemm, form: Form) -> Gemm:
    """What the kernel is given. Its image and result are reshapes of `patches` and the layer's."""
    gemm = dataclasses.replace(layer, features=form.pixels * layer.features, planes=form.planes)
    if not layer.geometry:
        channels = form.pixels * layer.channels
        return dataclasses.replace(gemm, batch=layer.batch // form.pixels, channels=channels)
    if not form.rows:
        return dataclasses.replace(gemm, geometry=widened(layer.geometry, form.pixels))

    unfolding = patches(layer, form)
    rest = [
        Axis(first.out, 1)
        if first.taps == axis.taps
        else Axis(
            first.out, -(-axis.taps // first.taps), axis.stride // first.stride, axis.dilation
        )
        for first, axis in zip(unfolding.geometry[:-1], layer.geometry, strict=False)
    ]
    geometry = (*rest, Axis(unfolding.geometry[-1].out, 1))
    gemm = dataclasses.replace(gemm, geometry=geometry, channels=unfolding.columns)
    if form.slides:
        return dataclasses.replace(gemm, unfolding=unfolding)
    if all(axis.taps == 1 for axis in geometry):
        return dataclasses.replace(gemm, batch=math.prod(gemm.pixels), geometry=())
    return gemm


def widened(geometry: Geometry, pixels: int) -> Geometry:
    if pixels == 1:
        return geometry
    last = geometry[-1]
    wide = Axis(last.size, last.span(pixels), pixels * last.stride, 1, last.before, last.after)
    return (*geometry[:-1], wide)


def patches(layer: Gemm, form: Form) -> Patches:
    """The unfolding, of the image with each row's bytes regrouped as the widest aligned words."""
    *outer, last = layer.geometry
    size, step, before, length = (
        layer.channels * n
        for n in (last.size, form.pixels * last.stride, last.before, last.span(form.pixels))
    )
    word = math.gcd(size, step, max(4, math.gcd(before, ALIGNMENT)))
    length += -before % word
    # Where the form slides, four threads load a word each.
    unit, whole = (4 * word, SLIDING_DEPTH) if form.slides else (word, ALIGNMENT)
    length += -length % math.lcm(unit, whole // math.gcd(form.rows, whole))
    words = Axis(size // word, length // word, step // word, 1, -(-before // word))

    geometry = []
    for dim, axis in enumerate(outer, 2):
        count = form.rows if dim == len(layer.geometry) else 1
        if count < axis.taps:
            groups = -(-axis.span(axis.out) // count)
            axis = _with_outputs(Axis(axis.size, count, count, 1, axis.before), groups)
        geometry.append(axis)
    return Patches(layer.batch, word, (*geometry, _with_outputs(words, last.out // form.pixels)))


def weights(w: jax.Array, layer: Gemm, form: Form) -> jax.Array:
    """(*kernel, C, O) weights as the form's (taps, channels, features)."""
    if not layer.geometry:
        return _shifted_copies(w[None], Axis(1, 1), form.pixels).reshape(
            1, -1, form.pixels * layer.features
        )
    last = layer.geometry[-1]
    if form.pixels > 1 or form.rows:
        w = _shifted_copies(w, last, form.pixels)
    if not form.rows:
        return w.reshape(-1, *w.shape[-2:])

    unfolding = patches(layer, form)
    w = w.reshape(-1, *(w.shape[-4:-3] or (1,)), w.shape[-3] * w.shape[-2], w.shape[-1])
    lead = -last.before * layer.channels % unfolding.channels
    tail = unfolding.columns // form.rows - lead - w.shape[2]
    w = jnp.pad(w, [(0, 0), (0, -w.shape[1] % form.rows), (lead, tail), (0, 0)])
    return w.reshape(-1, unfolding.columns, w.shape[-1])


def _shifted_copies(w: jax.Array, axis: Axis, count: int) -> jax.Array:
    """The filter, undilated along its last spatial axis, at each of `count` strides."""
    zero, outer = jnp.zeros((), w.dtype), [(0, 0, 0)] * (w.ndim - 3)
    edges = [
        (i * axis.stride, (count - 1 - i) * axis.stride, axis.dilation - 1) for i in range(count)
    ]
    return jnp.concatenate([lax.pad(w, zero, [*outer, e, (0, 0, 0), (0, 0, 0)]) for e in edges], -1)


def _with_outputs(axis: Axis, count: int) -> Axis:
    """The axis, padded or cut at its end to give this many outputs."""
    return dataclasses.replace(axis, after=axis.span(count) - axis.before - axis.size)


def cycles_around(layer: Gemm, form: Form, card: Card) -> float:
    """The cycles of the kernels that a form needs beside the implicit GEMM."""
    gemm = problem(layer, form)
    # In bytes, each weighted by how far its kernel stays below the memory's speed.
    passes: list[float] = []
    if form.rows and not form.slides:
        slowness = 1.5 if patches(layer, form).channels >= 4 else 6
        passes.append(slowness * (layer.image_bytes + gemm.image_bytes))
    if card.pads_image(gemm):
        passes.append(6 * gemm.image_bytes)
    if gemm.features * gemm.itemsize % ALIGNMENT:
        passes += [6 * gemm.result_bytes] * (1 + gemm.residual)
    # A model's weights are rearranged once, but those of a lone call may be on every call.
    weights = (form != Form()) * (LAUNCH_CYCLES / 4 + gemm.steps(1) * gemm.features / 500)
    return weights + sum(LAUNCH_CYCLES + size / BYTES_PER_CYCLE for size in passes)
