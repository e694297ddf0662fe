"""`jaxblock convert`."""

import argparse
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxblock import _files
from jaxblock.cli import arrays
from jaxblock.cli.archives import is_archive
from jaxblock.cli.describe import integers
from jaxblock.layout import Layout, host


def convert(args: argparse.Namespace) -> None:
    """Rewrite a raw or .npy buffer from one layout to another."""
    source, target = Layout(args.source), Layout(args.target)
    gains_batch = target.letters == "n" + source.letters
    drops_batch = source.letters == "n" + target.letters
    if source.ndim != target.ndim and not (gains_batch or drops_batch):
        raise ValueError(
            f"{source.tag!r} has {source.ndim} dimensions and {target.tag!r} has {target.ndim}; "
            "--from and --to must have as many, unless one only lacks the batch, n"
        )
    if source.ndim == target.ndim:
        _check_letters(source, target)
    if path := next(filter(is_archive, (args.input, args.output)), None):
        raise ValueError(f"{path} is an archive; convert takes and writes one .npy or raw buffer")
    buffer = _read(args.input, None if args.dtype is None else _dtype(args.dtype))
    dims = integers("--dims", args.dims) if args.dims else _dims_of(buffer, source, args.input)
    if not host.can_hold(buffer.shape, expected := source.physical_shape(dims)):
        sizes = ", ".join(map("{}={}".format, source.letters, dims))
        raise ValueError(
            f"{sizes} in {source.tag!r} is stored as {list(expected)}, or {math.prod(expected):,} "
            f"elements, but {args.input} holds {buffer.dtype}{list(buffer.shape)}"
        )
    values = host.to_logical(buffer, source, dims)
    if drops_batch and dims[0] != 1:
        raise ValueError(f"{args.input} holds {dims[0]} samples, and {target.tag!r} only one")
    values = values[None] if gains_batch else values[0] if drops_batch else values
    if args.flip_sign and values.dtype not in (np.int8, np.uint8):
        raise ValueError(f"--flip-sign is for int8 and uint8, not {values.dtype}")
    result = host.to_physical(host.flip_sign(values) if args.flip_sign else values, target)
    _write(args.output, np.ascontiguousarray(result))
    stored = f"{result.dtype}{list(result.shape)}"
    print(f"{args.output}: {stored}, which is {values.shape} in {target.tag}")


def _check_letters(source: Layout, target: Layout) -> None:
    """Dimensions correspond by their logical places, which must not turn channels into rows."""
    if "a" in source.letters + target.letters:
        return
    for ours, theirs in zip(source.letters, target.letters, strict=True):
        if ours != theirs and ours in target.letters:
            raise ValueError(
                f"{source.tag!r} has the dimensions {source.letters!r} and {target.tag!r} has "
                f"{target.letters!r}, so {ours} would become {theirs}; use the same letters in both"
            )


def _dtype(name: str) -> np.dtype:
    dtype = jnp.dtype(name)
    if not jnp.issubdtype(dtype, jnp.number) or jax.dtypes.itemsize_bits(dtype) < 8:
        raise ValueError(f"--dtype must be a type of number that has whole bytes, not {name!r}")
    return dtype


def _read(path: Path, dtype: np.dtype | None) -> np.ndarray:
    if arrays.is_array(path):
        values = arrays.whole(arrays.open_array(path))
        if dtype is not None and dtype != values.dtype:
            raise ValueError(f"{path} holds {values.dtype}, not {dtype}; --dtype is for raw input")
        return values
    return arrays.whole(arrays.open_raw(path, np.dtype(np.int8) if dtype is None else dtype))


def _dims_of(buffer: np.ndarray, source: Layout, path: Path) -> tuple[int, ...]:
    """Only an array that has an axis for each dimension, and no padding, says what they are."""
    if source.blocks or buffer.ndim != source.ndim:
        raise ValueError(
            f"{path} does not say what its sizes are in {source.tag!r}; give them as "
            f"--dims {' '.join(source.letters.upper())}"
        )
    return tuple(buffer.shape[source.order.index(dim)] for dim in range(source.ndim))


def _write(path: Path, values: np.ndarray) -> None:
    if arrays.is_array(path) and values.dtype.isbuiltin == 2:  # Defined outside NumPy.
        raise ValueError(f"an .npy file cannot say that it holds {values.dtype}; write a raw file")
    with _files.replacing(path) as draft, draft.open("wb") as file:
        if arrays.is_array(path):
            np.save(file, values)
        else:
            values.tofile(file)
