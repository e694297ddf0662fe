"""The real TPU compiler, which needs libtpu but no TPU. `.ci/tpu` sets it up."""

import functools
import importlib.util
import os
import socket

import jax
import pytest

TOPOLOGIES = {"v5e": "v5e:2x2", "v6e": "v6e:2x2", "v5p": "v5p:2x2x1", "7x": "tpu7x:2x2x1"}
TOPOLOGIES["v4"] = "v4:2x2x1"

# Without these, libtpu asks a cloud's metadata address what machine it is on.
NO_METADATA = (
    "TPU_SKIP_MDS_QUERY",
    "TPU_ACCELERATOR_TYPE",
    "TPU_WORKER_HOSTNAMES",
    "TPU_WORKER_ID",
)


def why_not():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        return "libtpu is run only in an empty network namespace; .ci/tpu makes one where it can"
    if missing := [name for name in NO_METADATA if name not in os.environ]:
        return f"libtpu is run only with {', '.join(missing)} set, as .ci/tpu does"
    return None if importlib.util.find_spec("libtpu") else "libtpu is not installed; run .ci/tpu"


AVAILABLE = why_not() is None
needs_compiler = pytest.mark.skipif(not AVAILABLE, reason=str(why_not()))


@functools.cache
def devices(chip):
    from jax.experimental import topologies

    assert AVAILABLE, why_not()
    return topologies.get_topology_desc(TOPOLOGIES[chip], "tpu").devices


def compile_for(chip, function, *args, count=1, specs=None):
    """The compiled program's text, on a mesh "x" of `count` chips. `specs` shards each argument."""
    mesh = jax.sharding.Mesh(devices(chip)[:count], ("x",))

    def placed(arg, spec):
        sharding = jax.NamedSharding(mesh, spec)
        shapes = jax.eval_shape(lambda arg: arg, arg)
        return jax.tree.map(lambda x: x.update(sharding=sharding), shapes)

    args = list(map(placed, args, specs or [jax.P()] * len(args)))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function).lower(*args).compile().as_text()
