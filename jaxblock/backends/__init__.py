"""The choice of a backend, and the backends.

A backend is a module of four functions:

- `why_not(sizes, target, interpret)`: the reason that it cannot run a problem, or None.
- `configure(sizes, stage, target, interpret)`: a hashable, printable value that says how it would.
- `run(problem, sizes, config, interpret)`: the result.
- `weight_layout(rank)`: the tag in which it likes weights with that many spatial axes.

Its `PLATFORM` names the one platform that it compiles for, or is None.
"""
