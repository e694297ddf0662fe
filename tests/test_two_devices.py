import subprocess
import sys
from pathlib import Path

SCRIPT = """
import jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
import jaxblock as jb

x = np.arange(32, dtype=np.int8).reshape(4, 8)

def layers(rows):
    y = jb.qmatmul(rows, x.T, output=jb.output_stage(0.1, 0.1, 1.0))
    return jb.qsoftmax(jb.qadd(y, y, a_scale=0.1, b_scale=0.2, y_scale=0.3), 0.01)

mesh, split = jax.sharding.Mesh(np.array(jax.devices()), "rows"), jax.P("rows")
sharded = jax.jit(jax.shard_map(layers, mesh=mesh, in_specs=split, out_specs=split))(x)
assert len(sharded.sharding.device_set) == 2
np.testing.assert_array_equal(sharded, jax.jit(layers)(x))
"""


def test_fixed_point_compiles_for_two_devices():
    """In a process of its own, because the number of devices is fixed when JAX starts."""
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, cwd=Path(__file__).parents[1])
