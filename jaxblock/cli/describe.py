"""`jaxblock inspect` and `jaxblock layout`."""

import argparse
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxblock import tflite
from jaxblock.backends import target
from jaxblock.backends.choice import explain
from jaxblock.cli.job import DIGITS_MODEL
from jaxblock.layout import Layout
from jaxblock.tflite.model import rows_per_run


def inspect(args: argparse.Namespace) -> None:
    """List a model's layers, with their shapes, roundings and backends."""
    model = tflite.load(args.model or DIGITS_MODEL, args.runtime)
    runs = -(-(args.batch_size or 1) // rows_per_run(model.inputs[0]))
    rows = [["layer", "operator", "weights", "output", "scale", "zero", "rounding", "backend"]]
    reasons: dict[str, list[int]] = {}
    for index, layer in enumerate(model.layers):
        operands = [jax.ShapeDtypeStruct((runs, *x.shape), x.dtype) for x in layer.inputs]
        with target.known_from(model):  # `run` gives each device a program of its own.
            plans = explain(layer._kernel, *operands)
        plan = next(iter(plans), None)  # Most operators have no choice of backend.
        for backend, why in plan.skipped.items() if plan else ():
            reasons.setdefault(f"not {backend}: {why}", []).append(index)
        y, weights = layer.output, layer._kernel.arrays.get("weights")
        rows.append(
            [
                str(index),
                layer.kind,
                "-" if weights is None else "x".join(map(str, weights.shape)),
                f"{y.dtype}{list(y.shape)}",
                "-" if y.scale is None else f"{y.scale:.6g}",
                "-" if y.zero_point is None else str(y.zero_point),
                layer.rounding or "-",
                plan.backend if plan else "xla",
            ]
        )
    print(model, end="\n\n")
    _print_table(rows)
    for reason, layers in reasons.items():
        print(f"\nLayers {', '.join(map(str, layers))}: {reason}")


def layout(args: argparse.Namespace) -> None:
    """Describe a layout's tag on a shape: padding, strides, blocks and size."""
    tag, dims = Layout(args.tag), _integers("dims", args.dims)
    desc, dtype = tag.describe(dims), jnp.dtype(args.dtype)
    blocks = [f"{size} of {tag.letters[dim]}" for size, dim in tag.blocks]
    rows = [
        ["tag", f"{tag} ({tag.abstract})"],
        ["dims", f"{desc.dims}, in the order {', '.join(tag.letters)}"],
        ["padded dims", str(desc.padded_dims)],
        ["strides", str(desc.strides)],
        ["inner blocks", ", then ".join(blocks) or "none"],
        ["physical shape", str(tag.physical_shape(dims))],
        ["size", f"{desc.size} elements"],
        ["bytes", f"{desc.nbytes(dtype)} as {dtype}, of which {desc.padding_bytes(dtype)} pad"],
    ]
    if args.index:
        index = _integers("--index", args.index)
        rows.append(["offset", f"{desc.offset(index)}, for {index}"])
    _print_table(rows)


def _integers(name: str, words: Sequence[str]) -> tuple[int, ...]:
    parts = [part for part in re.split(r"[x,\s()\[\]]", " ".join(words)) if part]
    if not all(part.isdecimal() for part in parts):
        raise ValueError(f"{name} must be whole numbers, such as 2 17 5 4, not {' '.join(words)!r}")
    return tuple(map(int, parts))


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
