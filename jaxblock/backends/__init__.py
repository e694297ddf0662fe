"""The choice of a backend, and the backends.

A backend is a module. Its `PLATFORM` names the one platform that it compiles for, or is None. For
matmul and convolution it has:

- `why_not(sizes, target, interpret)`: the reason that it cannot run a problem, or None.
- `configure(sizes, stage, bias, target, interpret)`: a hashable, printable value that says how it
  would. The stage and the bias are the user's, and may be concrete.
- `run(problem, sizes, config, interpret)`: the result.
- `weight_layout(rank)`: the tag in which it likes weights with that many spatial axes.

For patches it has `why_not_im2col(patches, dtype, target, interpret)` and
`im2col(x, pad_value, patches, problem, interpret)`.

One that has a pooling kernel has `why_not_pool(sizes, target, interpret)`,
`configure_pool(sizes, target, interpret)` and `max_pool(x, geometry, config, interpret)`.

One that sets `FUSES_RESIDUAL` finds a residual sum in its problem. For the others, XLA adds it.
"""
