"""`jaxblock check`."""

import argparse
from typing import Any

import jax
import numpy as np

from jaxblock.backends import choice, target
from jaxblock.backends.registry import BACKENDS
from jaxblock.cli.check.cases import Case, cases

_DECLINED, _EQUAL = "-", "equal"


def check(args: argparse.Namespace) -> int:
    """Hold every backend that this machine's device can run to NumPy, on seeded cases."""
    if args.seed < 0:
        raise ValueError(f"--seed must not be negative, but is {args.seed}")
    device = target.current()
    capability = f", compute capability {device.capability}" if device.capability else ""
    print(f"Device: {device.kind}{capability}. JAX {jax.__version__}. Seed {args.seed}.")
    reasons = {name: backend.why_not(device, False) for name, backend in BACKENDS.items()}
    names = [name for name, reason in reasons.items() if not reason]
    print(f"Backends: {', '.join(names)}")
    for name in (name for name in reasons if name not in names):
        print(f"    not {name}: {reasons[name]}")

    every = [c for c in cases(np.random.default_rng(args.seed)) if c.backend in (None, *names)]
    width, faults, count = max(len(case.name) for case in every), [], 0

    def row(first: str, cells: list[str]) -> None:
        print("  ".join([first.ljust(width), *(x.ljust(10) for x in cells)]).rstrip(), flush=True)

    print()
    row("", names)
    for case in every:
        outcomes = [_outcome(case, name) for name in names]
        row(case.name, [word for word, _ in outcomes])
        pairs = zip(names, outcomes, strict=True)
        faults += [f"{case.name}, on {name}: {why}" for name, (_, why) in pairs if why]
        count += sum(word != _DECLINED for word, _ in outcomes)
    print(f"\nA {_DECLINED} is a case that the backend leaves to another.", *faults, sep="\n")
    print(f"FAILED: {len(faults)} of {count} runs." if faults else f"PASSED: all {count} runs.")
    return int(bool(faults))


def _outcome(case: Case, backend: str) -> tuple[str, str | None]:
    """A word for the table, and what is wrong."""
    if case.backend not in (None, backend):
        return _DECLINED, None
    try:
        arrays: Any = jax.device_put(case.arrays)  # After a kernel's crash, this fails too.
        # On one device of several, kernels are chosen only if nothing can be sharded.
        with choice.use_backend(backend), target.certain_from(arrays):
            plans = choice.explain(case.function, *jax.eval_shape(lambda: arrays))
            if all(plan.backend != backend for plan in plans):
                return _declined(case, str(plans))
            y = np.asarray(jax.jit(case.function)(*arrays))
    except Exception as error:  # Whatever a compiler raises, the other cases still tell more.
        if str(error).startswith(f"backend {backend!r} cannot run "):
            return _declined(case, str(error))
        return "FAILS", f"{type(error).__name__}: {str(error)[:500]}"
    expected = case.expected
    if (y.dtype, y.shape) != (expected.dtype, expected.shape):
        return "DIFFERS", f"{y.dtype}{list(y.shape)} for {expected.dtype}{list(expected.shape)}"
    if (wrong := y != expected).any():
        first = f"{y[wrong][0]} for {expected[wrong][0]} at {np.argwhere(wrong)[0].tolist()}"
        return "DIFFERS", f"{wrong.sum():,} of {y.size:,} values differ, first {first}"
    return _EQUAL, None


def _declined(case: Case, reason: str) -> tuple[str, str | None]:
    """A case that is meant for one backend would otherwise pass without having run."""
    return ("FAILS", reason) if case.backend else (_DECLINED, None)
