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
    thinned: float = 1  # How much longer than its steps a lone consumer's share of an item takes.


class FusedRates(NamedTuple):
    """Those of the convolution with a stencil, and of that stencil alone."""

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


class ResidentRates(NamedTuple):
    """Those of the sliding convolution and the chain, for a tile of 64 rows."""

    # Any launch, and each KiB of weights that it loads first.
    launch: float = 4000
    preload: float = 37
    # A product: the share of its rated time on the tensor cores, and each instruction.
    multiply: float = 0.9
    instruction: float = 4
    # Each word and each byte that a row loads, and each step down a strip.
    word: float = 3
    byte: float = 0.3
    row: float = 40
    # A feature: its output stage, and how much more with a pool, a sum, or a shortcut's stage.
    result: float = 3
    pooled: float = 2.5
    summed: float = 7
    shortcut: float = 3.5
    # What a lone warpgroup takes: for each cycle of work, for a product and for an item.
    alone: float = 1.3
    product_wait: float = 300
    item_wait: float = 1500


RATES = Rates(
    launch=3080.0,
    preload=34.4,
    memory=0.519,
    tensor=0.97,
    shared=5.0,
    image_row=1.92,
    weight_row=1.56,
    result_row=2.54,
    straddling=1.06,
    unaligned=0.726,
    overhang=1.42,
    fetched=12.7,
    large_weights=10.5,
    large=10.0,
    copy=76.4,
    step=95.7,
    latency=772.0,
    result=10.2,
    residual=16.8,
    feature=6.0,
    tile=248.0,
    held=9.15,
    held_in_sum=1.41,
    multiply_in_turns=0.708,
    output_of_two=0.534,
    output_of_three=0.514,
    two_in_step=1.11,
    three_in_step=1.49,
    stalled=0.213,
    last_output=1.47,
    cluster=1170.0,
    exchanged=76.0,
    thinned=1.07,
)
FUSED_RATES = FusedRates(
    strip=153.0,
    load=2.8,
    filtered=4.78,
    product=2.22,
    maximum=0.22,
    stencil=1.21,
    band_result=7.82,
    band_feature=3.6,
    band_product=15.6,
    band_multiply=0.75,
    band_copies=1.85,
    band_launch=2.06,
    tile_wait=383.0,
    strip_wait=190.0,
    alone=0.647,
    work_of_two=1.18,
)
RESIDENT_RATES = ResidentRates(
    launch=1470.0,
    preload=48.2,
    multiply=0.743,
    instruction=0.456,
    word=1.39,
    byte=0.778,
    row=45.2,
    result=5.24,
    pooled=1.55,
    summed=6.03,
    shortcut=0.388,
    alone=1.44,
    product_wait=295.0,
    item_wait=132.0,
)
