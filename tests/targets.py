"""Runs an op on a backend in the most real way that this machine allows."""

import jax
import numpy as np
import pytest

import jaxblock as jb

ON_HOPPER = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
HAS_GPU_KERNELS = jax.__version_info__ >= (0, 11, 2)

needs_gpu_kernels = pytest.mark.skipif(not HAS_GPU_KERNELS, reason="the kernels need JAX 0.11.2")
needs_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")

BACKENDS = ["xla", pytest.param("mosaic_gpu", marks=needs_gpu_kernels)]


def on_backends(cases, *, interpreted, kernel_takes=lambda case: True, ids=str):
    """Parametrizes `backend` and `case`. The slow interpreter gets an even sample of the cases."""
    cases = list(cases)
    for_kernel = [case for case in cases if kernel_takes(case)]
    if not ON_HOPPER:
        sample = np.unique(np.linspace(0, len(for_kernel) - 1, interpreted).astype(int))
        for_kernel = [for_kernel[i] for i in sample]
    pairs = [pytest.param("xla", case, id=f"xla-{ids(case)}") for case in cases]
    pairs += [
        pytest.param("mosaic_gpu", case, id=f"mosaic_gpu-{ids(case)}", marks=needs_gpu_kernels)
        for case in for_kernel
    ]
    return pytest.mark.parametrize(("backend", "case"), pairs)


def pretend(device_kind, platform="gpu"):
    """A context in which JAX traces for a device that is not here."""
    device = jax.sharding.AbstractDevice(device_kind, 132, platform)
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def lower_for_gpu(function, *args, device_kind="NVIDIA H100 80GB HBM3"):
    with pretend(device_kind):
        return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def run(backend, function, *args):
    """`jit(function)(*args)` with every op on `backend`, proving that a kernel is in the program.

    Without a Hopper GPU the kernel is lowered for one, and then interpreted: each of the two
    accepts code that the other refuses.
    """
    with jb.use_backend(backend):
        if backend == "xla":
            return jax.jit(function)(*args)
        if ON_HOPPER:
            lowered = jax.jit(function).lower(*args)
            assert "mosaic_gpu" in lowered.as_text()
            return lowered.compile()(*args)
        assert "mosaic_gpu" in lower_for_gpu(function, *args)
    with jb.use_backend(backend, interpret=True):
        return jax.block_until_ready(jax.jit(function)(*args))
