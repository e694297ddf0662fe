"""Look-up in a small table."""

import jax
import jax.numpy as jnp


def look_up(table: jax.Array, indices: jax.Array) -> jax.Array:
    """`table[indices]` for indices within it, sharded like them."""
    sharding = jax.typeof(indices).sharding
    explicit = sharding if any(sharding.spec) else None
    return (
        jnp.asarray(table)
        .at[indices]
        .get(mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=explicit)
    )
