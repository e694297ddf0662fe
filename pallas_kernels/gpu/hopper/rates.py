"""The constants of the Hopper kernels' cost models, in cycles of an H100 at 1.755 GHz.

The defaults are estimates, from which `python -m benchmarks.tiles.fit` starts. It fits them all
together to measured times, so one alone is no measurement of what it names.
"""

from typing import NamedTuple


class Rates(NamedTuple):
    """Those of the implicit GEMM."""

    # Any launch, and each KiB of weights that it loads first.
    launch: float = 4000
    preload: float = 50
    memory: float = 0.56  # A KiB to or from device memory.
    # A step: its share of the tensor cores' rated time, and a KiB through shared memory.
    tensor: float = 0.85
    shared: float = 5
    # The copy engine: a row of the image, of weights and of results.
    image_row: float = 1.47
    weight_row: float = 1.47
    result_row: float = 2.5
    # The share more for rows that are read or written out of line, and a row that overhangs.
    straddling: float = 0.2
    unaligned: float = 0.3
    overhang: float = 1.6
    # A KiB from L2, and how much more it takes if the weights are large: so many MiB.
    fetched: float = 15
    large_weights: float = 4
    large: float = 8
    # The producer: a copy, a step, and the wait that the stages share.
    copy: float = 144
    step: float = 48
    latency: float = 760
    # An output stage: 128 results, how much more with a residual, a feature's operands, a tile.
    result: float = 23
    residual: float = 17
    feature: float = 4
    tile: float = 220
    # What a feature saves if registers keep its operands, without and with a residual to wait for.
    held: float = 3
    held_in_sum: float = 1
    # How much of the multiplies and of the output stage shows, for 2 or 3 consumers in turns.
    multiply_in_turns: float = 0.68
    output_of_two: float = 0.59
    output_of_three: float = 0.45
    # How much of the output stage shows for 2 or 3 consumers in step, how much of it their copies
    # stand still for, and how much shows at the end of a launch.
    two_in_step: float = 1.1
    three_in_step: float = 1.1
    stalled: float = 0.1
    last_output: float = 1.4
    # Split K: launching blocks as a cluster, and a KiB of sums from one block to another.
    cluster: float = 1200
    exchanged: float = 30


class FusedRates(NamedTuple):
    """Those of the kernels for several layers, and of the stencil that one of them replaces."""

    # A chain: the share of its layers' output stages, 128 results, and the wait for each product.
    chained_output: float = 1
    chained_result: float = 3
    chained_wait: float = 100
    # A stencil's thread: a strip, a load, a result, and each instruction of its filter.
    strip: float = 200
    load: float = 2
    filtered: float = 6
    product: float = 2
    maximum: float = 0.2  # Each tap of a max pool's result.
    stencil: float = 1  # The share of those that shows in a stencil alone.
    # A band's tile: 128 results, a feature's operands, a wgmma, and the shares of its rated time
    # and of copies.
    band_result: float = 8
    band_feature: float = 4
    band_product: float = 10
    band_multiply: float = 1
    band_copies: float = 1
    band_launch: float = 1  # Its share of the implicit GEMM's.
    # What a lone team takes: for a tile, for a strip, and for each cycle of work.
    tile_wait: float = 300
    strip_wait: float = 200
    alone: float = 1.3
    work_of_two: float = 1.1  # How much longer work takes with only two consumers.


class SlidingRates(NamedTuple):
    """Those of the sliding convolution."""

    launch: float = 4000
    # A row of a tile: the share of its rated time on the tensor cores, and each instruction.
    multiply: float = 0.9
    instruction: float = 4
    # Each word and each byte that a pixel loads.
    word: float = 3
    byte: float = 0.2
    # A feature: its share of a pool, and its output stage.
    pooled: float = 1
    result: float = 2
    # What a lone warpgroup takes: for each cycle of work, for a row and for a strip.
    alone: float = 1.3
    row_wait: float = 300
    strip_wait: float = 1500


RATES = Rates(
    launch=2990.0,
    preload=37.2,
    memory=0.604,
    tensor=0.839,
    shared=1.43,
    image_row=1.71,
    weight_row=1.48,
    result_row=2.99,
    straddling=1.34,
    unaligned=0.405,
    overhang=1.53,
    fetched=2.42,
    large_weights=20.6,
    large=9.59,
    copy=108.0,
    step=6.0,
    latency=1130.0,
    result=8.75,
    residual=21.5,
    feature=9.95,
    tile=222.0,
    held=10.5,
    held_in_sum=2.03,
    multiply_in_turns=0.687,
    output_of_two=0.657,
    output_of_three=0.538,
    two_in_step=1.21,
    three_in_step=1.59,
    stalled=0.366,
    last_output=1.56,
    cluster=1400.0,
    exchanged=66.3,
)
FUSED_RATES = FusedRates(
    chained_output=0.56,
    chained_result=7.88,
    chained_wait=113.0,
    strip=101.0,
    load=2.42,
    filtered=2.45,
    product=2.18,
    maximum=0.203,
    stencil=1.41,
    band_result=10.5,
    band_feature=3.14,
    band_product=42.2,
    band_multiply=0.288,
    band_copies=1.46,
    band_launch=1.91,
    tile_wait=365.0,
    strip_wait=357.0,
    alone=0.539,
    work_of_two=1.16,
)
SLIDING_RATES = SlidingRates()
