"""oneDNN's reorder through its C API, as the peer of benchmarks/reorder.py. Linux only."""

import contextlib
import ctypes
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import jaxblock as jb

# The values of oneDNN's enums.
_DATA_TYPES = {"float32": 3, "int8": 5}
_CPU_ENGINE, _IN_ORDER_STREAM, _ARG_SRC, _ARG_DST = 1, 1, 1, 17


class _Argument(ctypes.Structure):
    _fields_ = (("role", ctypes.c_int), ("memory", ctypes.c_void_p))


class OneDNN:
    """The loaded library."""

    def __init__(self) -> None:
        # Unbound, two OpenMP threads sometimes spin on one core and take 20 times as long. Loading
        # binds this thread too, which must not hold while JAX is timed.
        os.environ["OMP_PROC_BIND"] = "true"
        self._all_cores = os.sched_getaffinity(0)
        try:
            self._dnnl = ctypes.CDLL("libdnnl.so.3")
        except OSError as error:
            raise SystemExit(
                f"{error}\nInstall oneDNN with `micromamba create -p ./onednn -c conda-forge "
                "onednn`, and run with LD_LIBRARY_PATH=./onednn/lib"
            ) from None
        self._bound_cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self._all_cores)
        self._dnnl.dnnl_version.restype = ctypes.POINTER(ctypes.c_int)
        self._dnnl.dnnl_fmt_tag2str.restype = ctypes.c_char_p
        self.version = ".".join(map(str, self._dnnl.dnnl_version()[:3]))

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """The time in which oneDNN has the cores; it ends when its threads stop spinning."""
        os.sched_setaffinity(0, self._bound_cores)
        yield
        os.sched_setaffinity(0, self._all_cores)
        time.sleep(0.02)

    @contextlib.contextmanager
    def reorder(self, b: jb.BlockedArray, target: str) -> Iterator[Callable[[], np.ndarray]]:
        """A function that reorders a copy of `b`, always into the same flat buffer."""
        with contextlib.ExitStack() as cleanup:

            def create(kind: str, function: str, *args: Any) -> ctypes.c_void_p:
                handle = ctypes.c_void_p()
                self._call(function, ctypes.byref(handle), *args)
                cleanup.callback(self._call, f"{kind}_destroy", handle)
                return handle

            def memory(layout: jb.Layout) -> tuple[ctypes.c_void_p, ctypes.c_void_p, np.ndarray]:
                dims = (ctypes.c_int64 * 12)(*b.dims)
                args = layout.ndim, dims, _DATA_TYPES[b.dtype.name], self._format_tag(layout)
                desc = create("memory_desc", "memory_desc_create_with_tag", *args)
                buffer = _aligned(layout.describe(b.dims).size, b.dtype)
                pointer = ctypes.c_void_p(buffer.ctypes.data)
                return desc, create("memory", "memory_create", desc, engine, pointer), buffer

            engine = create("engine", "engine_create", _CPU_ENGINE, ctypes.c_size_t(0))
            stream = create("stream", "stream_create", engine, _IN_ORDER_STREAM)
            src_desc, src, src_buffer = memory(b.layout)
            dst_desc, dst, dst_buffer = memory(jb.Layout(target))
            src_buffer[:] = b.to_buffer()
            args = src_desc, engine, dst_desc, engine, None
            plan = create("primitive_desc", "reorder_primitive_desc_create", *args)
            primitive = create("primitive", "primitive_create", plan)
            arguments = (_Argument * 2)(_Argument(_ARG_SRC, src), _Argument(_ARG_DST, dst))

            def run() -> np.ndarray:
                self._call("primitive_execute", primitive, stream, 2, arguments)
                self._call("stream_wait", stream)
                return dst_buffer

            yield run

    def _call(self, name: str, *args: Any) -> None:
        if status := getattr(self._dnnl, f"dnnl_{name}")(*args):
            raise RuntimeError(f"dnnl_{name} failed with status {status}")

    def _format_tag(self, layout: jb.Layout) -> int:
        """The enum value of a tag, which oneDNN knows by its abstract name."""
        name = layout.abstract.tag.encode()
        return next(value for value in range(2048) if self._dnnl.dnnl_fmt_tag2str(value) == name)


def _aligned(size: int, dtype: np.dtype) -> np.ndarray:
    """An array that starts on a cache line, as XLA's do."""
    raw = np.empty(size * dtype.itemsize + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][: size * dtype.itemsize].view(dtype)
