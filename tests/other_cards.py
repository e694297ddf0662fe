"""Compiles `mosaic_mma` for cards that are not here, and reads the assembler's report.

    python -m tests.other_cards [CAPABILITY ...]

It needs `jax[cuda13]`, and no GPU. It fails if a kernel spills registers, or asks for more shared
memory than the card gives a block.
"""

import concurrent.futures
import functools
import os
import re
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies

import jaxblock as jb
from jaxblock.cli.check.cases import cases

# The multiprocessors of one such card, and the KiB of shared memory that a block may have.
CARDS = {"8.0": (108, 163), "8.6": (72, 99), "8.9": (58, 99), "10.0": (148, 227), "12.0": (170, 99)}
DESCRIPTION = """
platform_name: "CUDA" device_description_str: "card"
dnn_version_info {{ major: 9 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {} minor: {} feature_extension: {extension} }} core_count: {}
  shared_memory_per_block_optin: {shared} shared_memory_per_core: {shared}
  shared_memory_per_block: 49152 threads_per_block_limit: 1024 threads_per_warp: 32
  threads_per_core_limit: 2048 fpus_per_core: 128 block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535 block_dim_limit_z: 65535 memory_bandwidth: 1000000000000
  l2_cache_size: 4000000 clock_rate_ghz: 1.5 device_memory_size: 24000000000
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
}}
"""
# Layers that fill a card take the largest tiles: (side, channels, features, taps, adds a residual).
LARGE = [(14, 256, 256, 3, False), (56, 64, 64, 3, False), (56, 64, 256, 1, True)]
LARGE += [(7, 512, 2048, 1, True), (56, 24, 144, 1, False), (4, 4096, 4096, 1, False)]
# And the tallest strips: (side, channels, taps, the weights' zero point).
DEPTHWISE = [(14, 384, 3, 0), (14, 672, 5, 0), (56, 96, 7, 0), (28, 240, 5, 9)]


def calls():
    rng = np.random.default_rng(0)
    for case in cases(rng):
        if case.name != "grouped" and case.backend is None:
            yield case.name, case.function, case.arrays
    for side, channels, features, taps, adds in LARGE:
        stage = jb.FixedPoint(rng.integers(2**30, 2**31, features), 11, 3)
        shapes = [(256, side, side, channels), (taps, taps, channels, features)]
        shapes += [(256, side, side, features)] * adds
        arrays = [jax.ShapeDtypeStruct(shape, np.int8) for shape in shapes]
        yield f"{shapes[0]} x {shapes[1]}", functools.partial(layer, stage), arrays
        if side < 56:
            stage = jb.Float64Scale(rng.uniform(1e-4, 1e-3, features), 3)
            yield "the same in float64", functools.partial(layer, stage), arrays
    for side, channels, taps, zero_point in DEPTHWISE:
        stage = jb.FixedPoint(rng.integers(2**30, 2**31, channels), 9, 3)
        shapes = [(256, side, side, channels), (taps, taps, 1, channels)]
        arrays = [jax.ShapeDtypeStruct(shape, np.int8) for shape in shapes]
        function = functools.partial(layer, stage, groups=channels, w_zero_point=zero_point)
        yield f"{shapes[0]} x {shapes[1]}", function, arrays


def layer(stage, x, w, b=None, **options):
    residual = None if b is None else jb.Residual(b, a_scale=0.3, b_scale=0.2, y_scale=0.4)
    options |= {"padding": "SAME", "x_zero_point": -128}
    return jb.qconv(x, w, output=stage, residual=residual, **options)


def compile_for(capability, function, arrays):
    cores, shared = CARDS[capability]
    extension = "ACCELERATED_FEATURES" if float(capability) >= 9 else "NONE"
    text = DESCRIPTION.format(
        *capability.split("."), cores, shared=1024 * shared, extension=extension
    )
    (card,) = topologies.get_topology_desc("", "cuda", target_config=text, topology="1x1x1").devices
    sharding = jax.sharding.SingleDeviceSharding(card)
    arrays = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in arrays]
    described = type("Card", (jax.sharding.AbstractDevice,), {"compute_capability": capability})
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=described(capability, cores, "gpu"))
    with jax.sharding.use_abstract_mesh(mesh), jb.use_backend("mosaic_mma"):
        lowered = jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",))
    lowered.compile({"xla_gpu_autotune_level": 0})


def faults(capability, folder):
    """What is wrong with the kernels whose reports are in the folder, which this empties."""
    reports = "".join(path.read_text(errors="replace") for path in folder.iterdir())
    for path in folder.iterdir():
        path.unlink()
    targets = set(re.findall(r"for 'sm_(\d+)", reports))
    spilled = max(map(int, re.findall(r"(\d+) bytes spill stores", reports)), default=0)
    shared = max(map(int, re.findall(r"dynamic_shared_memory_size %c(\d+)", reports)), default=-1)
    if targets != {capability.replace(".", "")}:
        yield f"it was assembled for {targets}"
    if spilled:
        yield f"it spills {spilled} bytes"
    if not 0 <= shared <= 1024 * CARDS[capability][1]:
        yield f"it takes {shared} bytes of shared memory"


def passes(capability):
    jax.config.update("jax_platforms", "cpu")
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MOSAIC_GPU_DUMP_PTXAS="1", MOSAIC_GPU_DUMP_TO=folder)
        for name, function, arrays in calls():
            compile_for(capability, function, arrays)
            found = "; ".join(faults(capability, Path(folder)))
            print(f"{capability:5}{name:50}{found or 'ok'}", flush=True)
            failed |= bool(found)
    return not failed


def main(capabilities):
    # Mosaic keeps to the first card that a process compiles for.
    with concurrent.futures.ProcessPoolExecutor(max_tasks_per_child=1) as pool:
        return int(not all(list(pool.map(passes, capabilities or CARDS))))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
